"""Everything that a host takes from outside. The simulator replaces it, and nothing else."""

import asyncio
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import TypeVar

from ulid import ULID, base32

from swb.system import threads

T = TypeVar("T")

# Timers must count through suspend. macOS has no CLOCK_BOOTTIME, but its CLOCK_MONOTONIC does.
_STEADY_CLOCK: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_ULID_ENDINGS = [first + second for first in base32.ENCODE for second in base32.ENCODE]

_Commit = tuple[sqlite3.Connection, asyncio.Future[Exception | None]]


class World:
    def __init__(self) -> None:
        self._ulid_ms, self._ulid_stem = 0, ""
        self._ulid_endings: Iterator[str] = iter(())
        # A bare thread: an executor's bookkeeping takes longer than a fast disk's sync.
        self._commits: SimpleQueue[_Commit | None] = SimpleQueue()
        self._committer = threading.Thread(target=self._commit_forever, name="commit", daemon=True)
        self._committer.start()

    def wall_ms(self) -> int:
        """For display. It may be wrong, and may jump either way."""
        return time.time_ns() // 1_000_000

    def steady_ms(self) -> float:
        """For timers within one run of the daemon."""
        return time.clock_gettime(_STEADY_CLOCK) * 1000

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def ulid(self) -> str:
        # Making one is a tenth of a send's cost, so within a millisecond only the end changes.
        now_ms = self.wall_ms()
        while now_ms != self._ulid_ms or not (ending := next(self._ulid_endings, "")):
            self._ulid_ms, self._ulid_stem = now_ms, str(ULID(now_ms.to_bytes(6) + os.urandom(10)))
            self._ulid_endings = iter(_ULID_ENDINGS)
        return self._ulid_stem[:-2] + ending

    def in_thread(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        """For a call that may block for ever, such as a look at someone's folder."""
        return threads.start(work)

    async def commit(self, db: sqlite3.Connection) -> None:
        failure: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._commits.put((db, failure))
        if error := await failure:
            raise error

    def _commit_forever(self) -> None:
        while commit := self._commits.get():
            db, failure = commit
            outcome = None
            try:
                db.commit()
            except Exception as error:
                outcome = error
            with suppress(RuntimeError):  # The loop has closed.
                failure.get_loop().call_soon_threadsafe(_finish, failure, outcome)

    def close(self) -> None:
        """Wait for a commit that is still syncing."""
        self._commits.put(None)
        self._committer.join()

    def report(self, error: BaseException) -> None:
        """A failure in background work, which has no caller to tell."""
        logging.getLogger("swb").error("background work failed: %s", error, exc_info=error)


def _finish(failure: "asyncio.Future[Exception | None]", outcome: Exception | None) -> None:
    if not failure.cancelled():
        failure.set_result(outcome)
