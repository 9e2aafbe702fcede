"""Threads for calls that may never return, such as one into a folder on a dead network disk.

An executor won't do: a few stuck calls would fill it, and it waits for them when the program exits.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

MAX_IDLE = 4

_Jobs = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]]
_idle: list[_Jobs] = []


def start(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run `work` at once, on an idle thread or a new one. Cancelling doesn't stop it."""
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    try:
        jobs = _idle.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="blocking", daemon=True).start()
    jobs.put((work, outcome))
    return outcome


def _serve(jobs: _Jobs) -> None:
    is_needed = True
    while is_needed:
        work, outcome = jobs.get()
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        if is_needed := len(_idle) < MAX_IDLE:
            _idle.append(jobs)
        with suppress(RuntimeError):  # The loop has closed.
            outcome.get_loop().call_soon_threadsafe(_finish, outcome, result, failure)


def _finish(outcome: asyncio.Future[Any], result: object, failure: Exception | None) -> None:
    if outcome.cancelled():
        return
    if failure:
        outcome.set_exception(failure)
    else:
        outcome.set_result(result)
