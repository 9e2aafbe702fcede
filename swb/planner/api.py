"""Starting, resuming, following and stopping a run."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from ulid import ULID

from swb.client import Client
from swb.client.session import Session
from swb.features.tasks import OPEN, TaskRow
from swb.planner import local_workers, report
from swb.planner.backend import SETTINGS_KEY, host_name, run_of
from swb.planner.calls import CallFeed
from swb.planner.pool import WorkerPool, planner_tag, workers_with
from swb.planner.shapes import Progress, Result, Settings, amended
from swb.protocol.errors import Conflict, DaemonFailed, InvalidArgument, TooLarge
from swb.protocol.limits import WAIT_SECONDS
from swb.protocol.secrets import mask
from swb.protocol.tags import takes_work_from
from swb.protocol.text import one_line, suggestion
from swb.workers.backend import WORKER
from swb.workers.session import RetryingSession
from swb.workers.worker import first_of

GOAL_BYTES = 100_000
USAGE_WAIT_S = 3
"""How long an ended run waits for cancelled workers to say what they spent."""
HANDOVER_S = 10
PLANNER_ATTEMPTS = 5
"""A long-running planner that dies is usually restarted, and then continues the run."""

_DEFAULTS = Settings()
_FIXED_AT_START = ("mode", "review", "simulate", "on")

Helpers = Sequence[asyncio.Task[None]]
"""The planner and workers that run in this process."""


class RunHandle:
    """A run that is being followed. Leaving its `async with` early stops it, unless detached."""

    def __init__(self, session: RetryingSession, task: TaskRow, helpers: Helpers) -> None:
        self._session, self._task, self._helpers = session, task, helpers
        self._run = run_of(task)
        self.id, self.settings = self._run.id, self._run.settings
        self._feed = CallFeed(session, self.id)
        self._detached = False
        self._followed_since = time.monotonic() if task.status in OPEN else None

    def progress(self) -> Progress:
        """As of the last change that `result` has read."""
        return report.progress(self._run, self._seconds(), self._task.waiting_because)

    async def result(self) -> Result:
        """Wait for the run to end."""
        await first_of(self._follow_task(), self._follow_calls(), helpers=self._helpers)
        return await self._final_result()

    async def stop(self) -> Result:
        """Cancel every call, on every host, and give what there is."""
        self._session.retries = False
        try:
            with suppress(Conflict):  # It has ended by itself.
                await self._session.task_cancel(self.id)
            self._task = await _read(self._session, self.id)
            return await self._final_result()
        except DaemonFailed as error:
            raise DaemonFailed(
                f"Run {self.id} may still be spending, up to its limit. "
                f"Stop it with `swb task cancel {self.id}`. {error}"
            ) from None

    def detach(self) -> None:
        """Let a run that another host's planner drives go on without this process."""
        if not self.settings.on:
            raise InvalidArgument("Only a run that was started with --on HOST can go on alone.")
        self._detached = True

    async def _follow_task(self) -> None:
        while self._task.status in OPEN:
            self._task = await _changed(self._session, self._task, WAIT_SECONDS)

    async def _follow_calls(self) -> None:
        while True:
            self._run.update(await self._feed.changes())

    async def _final_result(self) -> Result:
        run, attempt = self._run, self._task.attempt

        def awaits_usage() -> bool:
            ours = [call for call in run.calls.values() if call.info.attempt == attempt]
            return any(call.is_open or (call.unreported and not call.lost) for call in ours)

        run.update(await self._feed.changes(0))
        # If the planner died, its calls may run on. A resume collects those.
        with suppress(TimeoutError):
            async with asyncio.timeout(USAGE_WAIT_S):
                while awaits_usage():
                    run.update(await self._feed.changes())
        # Folded again, because only now is it certain which attempt was the last.
        final = run_of(self._task)
        final.update(run.calls.values())
        if self._task.status == "completed":
            return report.result(final, self._seconds(), self._task.result or "", None)
        reason = self._task.reason or self._task.status
        sentence = f"{reason[0].upper()}{reason[1:].rstrip('.')}."
        result = report.result(final, self._seconds(), report.partial_answer(final), sentence)
        if self.settings.on and not await self._reaches(self.settings.on):
            result.notes.append(
                f"{self.settings.on} can't be reached. Until it hears of the stop, the run may "
                f"go on there, within its limit of {report.dollars(self.settings.limits.max_cost)}."
            )
        return result

    async def _reaches(self, name: str) -> bool:
        hosts = (await self._session.hosts()).hosts
        return any(host.connected and host.name.lower() == name.lower() for host in hosts)

    def _seconds(self) -> float:
        # The task's times are by its home's clock, so they can't be compared with this host's.
        if self._followed_since is not None:
            return time.monotonic() - self._followed_since
        start, end = self._task.started_at, self._task.finished_at
        return max((end - start).total_seconds(), 0) if start and end else 0


async def ask(
    goal: str, settings: Settings = _DEFAULTS, *, environ: Mapping[str, str] = os.environ
) -> Result:
    """Run a goal to its end. `environ` says where agentd is, as for `Client`."""
    async with start(goal, settings, environ=environ) as run:
        return await run.result()


@asynccontextmanager
async def start(
    goal: str, settings: Settings = _DEFAULTS, *, environ: Mapping[str, str] = os.environ
) -> AsyncIterator[RunHandle]:
    goal, settings, run_id = _checked_goal(goal), _checked(settings), str(ULID())
    async with Client(environ) as client, AsyncExitStack() as stack:
        session, here = RetryingSession(client), await host_name(client)
        helpers = await _ensure_workers(stack, session, run_id, settings, environ, here, here)
        await session.task_create(
            task_id=run_id,
            title=f"{'Simulated' if settings.simulate else 'Ask'}: {one_line(mask(goal), 120)}",
            description=goal,
            required_all=[planner_tag(settings.on or run_id)],
            home=settings.on,
            max_attempts=PLANNER_ATTEMPTS if settings.on else 1,
            notify=False,
            options={SETTINGS_KEY: settings},
            cwd=str(Path.cwd()),
        )
        yield await stack.enter_async_context(_followed(session, run_id, helpers))


@asynccontextmanager
async def resume(
    run_id: str, changes: Mapping[str, Any] = {}, *, environ: Mapping[str, str] = os.environ
) -> AsyncIterator[RunHandle]:
    """Go on with a stopped run, follow a running one, or fetch a finished one's answer.

    `changes` are to its settings, as in `{"limits": {"max_cost": 3}}`.
    """
    async with Client(environ) as client, AsyncExitStack() as stack:
        session, here = RetryingSession(client), await host_name(client)
        task = await _read(session, run_id.strip())
        earlier, run_id = run_of(task).settings, task.task_id
        settings = _checked(amended(earlier, changes))
        for name in _FIXED_AT_START:
            if getattr(settings, name) != getattr(earlier, name):
                raise InvalidArgument(f"--{name} can't change on a resume. Start a new run.")
        if task.status == "in_progress" and not settings.on and _planner_has_died(task, here):
            task = await _changed(session, task, WAIT_SECONDS)
        if task.status in OPEN and settings != earlier:
            raise Conflict(f"The run is going. To change it, first run `swb task cancel {run_id}`.")
        helpers: Helpers = ()
        if task.status not in ("completed", "in_progress"):
            # A retry counts as posted by the host that asks for it.
            origin = task.created_on if task.status in OPEN else here
            helpers = await _ensure_workers(stack, session, run_id, settings, environ, here, origin)
        if task.status not in (*OPEN, "completed"):
            await session.task_retry(run_id, options={SETTINGS_KEY: settings})
        yield await stack.enter_async_context(_followed(session, run_id, helpers))


@asynccontextmanager
async def _followed(
    session: RetryingSession, run_id: str, helpers: Helpers
) -> AsyncIterator[RunHandle]:
    run = RunHandle(session, await _read(session, run_id), helpers)
    try:
        if run.settings.on and run._task.status == "pending":
            # Once the other host has taken it, this one may be shut.
            run._task = await _changed(session, run._task, HANDOVER_S)
        yield run
    finally:
        if run._task.status in OPEN and not run._detached:
            await run.stop()


async def _ensure_workers(
    stack: AsyncExitStack,
    session: Session,
    run_id: str,
    settings: Settings,
    environ: Mapping[str, str],
    here: str,
    origin: str,
) -> Helpers:
    """See that the run has a planner and workers, before anything is posted.

    `here` is this host, and `origin` is the one that the run counts as posted on.
    """
    if settings.on:
        await _check_planner(session, settings.on, origin)
    host = settings.on or here
    own_workers = settings.workers or settings.simulate
    pool = None if own_workers else await WorkerPool.find(session, run_id, settings, host)
    if pool and not pool.workers:
        if pool.unfit:
            raise Conflict(f"No worker can be used: {pool.unfit[0]}.")
        workers = await workers_with(session, [WORKER])
        others = [each.name for each in workers if not takes_work_from(each.tags, host)]
        hint = f" {others[0]} would, if its owner added --from {host}." if others else ""
        raise Conflict(
            f"No worker takes work from {host}.{hint} Start one with `swb worker --model MODEL`, "
            "or add --worker MODEL. --simulate needs no model."
        )
    if settings.on:
        return ()
    return await stack.enter_async_context(
        local_workers.started(session.client, run_id, settings, environ, origin)
    )


async def _check_planner(session: Session, host: str, origin: str) -> None:
    names = [each.name.lower() for each in (await session.hosts()).hosts]
    if host.lower() not in names:
        raise InvalidArgument(f"No host is called {host!r}.{suggestion(host, names)}")
    planners = await workers_with(session, [planner_tag(host)])
    if not any(takes_work_from(each.tags, origin) for each in planners):
        raise Conflict(
            f"No planner on {host} takes work from {origin}, or {host} can't be reached. "
            f"There, run: swb worker --planner --from {origin} --service planner"
        )


def _checked(settings: Settings) -> Settings:
    if settings.simulate and settings.workers:
        raise InvalidArgument("--simulate calls no model. Leave it out, or --worker.")
    if settings.on and (settings.workers or settings.simulate):
        raise InvalidArgument(
            "--worker and --simulate end with this process, so they can't go with --on. "
            "Start a worker on a host that stays up."
        )
    return amended(settings, {})


def _checked_goal(goal: str) -> str:
    try:
        size = len(goal.encode())
    except UnicodeEncodeError:
        raise InvalidArgument(
            "The goal is not valid UTF-8. Check the terminal's encoding."
        ) from None
    if size > GOAL_BYTES:
        raise TooLarge(f"The goal is over {GOAL_BYTES:,} bytes. Shorten it.")
    if not one_line(goal):
        raise InvalidArgument("The goal is blank. Say what you want to know, or to have written.")
    return goal.strip()


def _planner_has_died(task: TaskRow, here: str) -> bool:
    """Whether a run's planner was a process of this host whose death agentd has yet to notice."""
    _, host, pid, _ = str(task.assigned_to).split(":")
    return host == here and not psutil.pid_exists(int(pid))


async def _read(session: Session, run_id: str) -> TaskRow:
    return (await session.task_wait(run_id, wait_seconds=0)).task


async def _changed(session: Session, task: TaskRow, wait_s: float) -> TaskRow:
    return (await session.task_wait(task.task_id, task.status, wait_seconds=wait_s)).task
