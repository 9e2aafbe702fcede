"""Starting, resuming, following and stopping a run."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

import psutil
from ulid import ULID

from swb.client import Client
from swb.planner import local, report
from swb.planner.backend import SETTINGS, run_of
from swb.planner.calls import OPEN, Feed, Task
from swb.planner.crew import WORKER, Crew, members, planner_tag
from swb.planner.shapes import Progress, Result, Settings, amended
from swb.protocol.errors import Conflict, DaemonFailed, InvalidArgument, TooLarge
from swb.protocol.limits import WAIT_SECONDS
from swb.protocol.text import one_line, suggestion
from swb.workers.session import Session

GOAL_BYTES = 100_000
LAST_REPORTS_S = 3
"""How long an ended run waits for cancelled workers to say what they spent."""
HANDOVER_S = 10
PLANNER_LIVES = 5
"""A standing planner that dies is usually restarted, and then takes the run up again."""

_ME = "operator"
_DEFAULTS = Settings()
_FIXED_AT_START = ("mode", "review", "simulate", "on")


class Asking:
    """A run that is being followed. Leaving its `async with` early stops it, unless detached."""

    def __init__(self, session: Session, task: Task) -> None:
        self._session, self._task = session, task
        self._run = run_of(task)
        self.id, self.settings = self._run.id, self._run.settings
        self._feed = Feed(session, self.id)
        self._helpers: Sequence[asyncio.Task[None]] = ()
        self._detached = False

    def progress(self) -> Progress:
        """As of the last news that `result` has read."""
        return report.progress(self._run, self._seconds(), self._task.get("waiting_because"))

    async def result(self) -> Result:
        """Wait for the run to end."""
        following = asyncio.create_task(self._follow_calls())
        try:
            await local.first_of(self._follow_task(), [following, *self._helpers])
        finally:
            following.cancel()
        return await self._settled()

    async def stop(self) -> Result:
        """Cancel every call, on every host, and give what there is."""
        self._session.patient = False
        try:
            with suppress(Conflict):  # It has ended by itself.
                await self._session.call("task_cancel", me=_ME, task_id=self.id)
            self._task = await _read(self._session, self.id)
            return await self._settled()
        except DaemonFailed as error:
            raise DaemonFailed(
                f"Run {self.id} may still be spending, up to its limit. "
                f"Stop it with `swb task cancel {self.id}`. {error}"
            ) from None

    def detach(self) -> None:
        """Let a run that another planner conducts go on without this process."""
        if not self.settings.on:
            raise InvalidArgument("Only a run that was started with --on HOST can go on alone.")
        self._detached = True

    async def _follow_task(self) -> None:
        while self._task["status"] in OPEN:
            self._task = await _changed(self._session, self._task, WAIT_SECONDS)

    async def _follow_calls(self) -> None:
        while True:
            self._run.update(await self._feed.news())

    async def _settled(self) -> Result:
        run, sitting = self._run, self._task.get("attempt")

        def is_owed_a_report() -> bool:
            ours = [call for call in run.calls.values() if call.mark.sitting == sitting]
            return any(call.is_open or (call.unreported and not call.lost) for call in ours)

        run.update(await self._feed.news(0))
        # With its planner dead, the calls that it left running are for a resume to collect.
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_REPORTS_S):
                while is_owed_a_report():
                    run.update(await self._feed.news())
        # Afresh, because only now is it certain which sitting was the last.
        final = run_of(self._task)
        final.update(run.calls.values())
        if self._task["status"] == "completed":
            return report.result(final, self._seconds(), self._task["result"] or "", None)
        reason = self._task.get("reason") or self._task["status"]
        sentence = f"{reason[0].upper()}{reason[1:].rstrip('.')}."
        result = report.result(final, self._seconds(), report.pieces(final), sentence)
        if self.settings.on and not await self._reaches(self.settings.on):
            result.notes.append(
                f"{self.settings.on} can't be reached. Until it hears of the stop, the run may "
                f"go on there, within its limit of {report.dollars(self.settings.limits.max_cost)}."
            )
        return result

    async def _reaches(self, name: str) -> bool:
        hosts = (await self._session.call("hosts"))["hosts"]
        return any(host["connected"] and host["name"].lower() == name.lower() for host in hosts)

    def _seconds(self) -> float:
        start = self._task.get("started_at") or self._task["created_at"]
        end = None if self._task["status"] in OPEN else self._task.get("finished_at")
        now = datetime.fromisoformat(end) if end else datetime.now(UTC)
        return max((now - datetime.fromisoformat(start)).total_seconds(), 0)


Opening = AbstractAsyncContextManager[Asking]


async def ask(
    goal: str, settings: Settings = _DEFAULTS, *, environ: Mapping[str, str] = os.environ
) -> Result:
    """Run a goal to its end. `environ` says where agentd is, as for `Client`."""
    async with start(goal, settings, environ=environ) as run:
        return await run.result()


@asynccontextmanager
async def start(
    goal: str, settings: Settings = _DEFAULTS, *, environ: Mapping[str, str] = os.environ
) -> AsyncIterator[Asking]:
    goal, settings, run_id = _checked_goal(goal), _checked(settings), str(ULID())
    async with AsyncExitStack() as stack:
        session = await _connect(stack, environ)
        helpers = await _staff(stack, session, run_id, settings, environ, session.host)
        await session.call(
            "task_create",
            me=_ME,
            task_id=run_id,
            title=f"{'Simulated' if settings.simulate else 'Ask'}: {one_line(goal, 120)}",
            description=goal,
            required_all=[planner_tag(settings.on or run_id)],
            home=settings.on,
            max_attempts=PLANNER_LIVES if settings.on else 1,
            notify=False,
            options={SETTINGS: settings},
        )
        yield await stack.enter_async_context(_followed(session, run_id, helpers))


@asynccontextmanager
async def resume(
    run_id: str, changes: Mapping[str, Any] = {}, *, environ: Mapping[str, str] = os.environ
) -> AsyncIterator[Asking]:
    """Go on with a stopped run, follow a running one, or fetch a finished one's answer.

    `changes` are to its settings, as in `{"limits": {"max_cost": 3}}`.
    """
    async with AsyncExitStack() as stack:
        session = await _connect(stack, environ)
        task = await _read(session, run_id.strip())
        earlier, run_id = run_of(task).settings, task["task_id"]
        settings = _checked(amended(earlier, changes))
        for name in _FIXED_AT_START:
            if getattr(settings, name) != getattr(earlier, name):
                raise InvalidArgument(f"--{name} can't change on a resume. Start a new run.")
        if task["status"] == "in_progress" and not settings.on and _has_died(session, task):
            task = await _changed(session, task, WAIT_SECONDS)
        if task["status"] in OPEN and settings != earlier:
            raise Conflict(f"The run is going. To change it, first run `swb task cancel {run_id}`.")
        helpers: Sequence[asyncio.Task[None]] = ()
        if task["status"] not in ("completed", "in_progress"):
            # A retry counts as posted by the host that asks for it.
            origin = task["created_on"] if task["status"] in OPEN else session.host
            helpers = await _staff(stack, session, run_id, settings, environ, origin)
        if task["status"] not in (*OPEN, "completed"):
            await session.call_once(
                "task_retry", me=_ME, task_id=run_id, options={SETTINGS: settings}
            )
        yield await stack.enter_async_context(_followed(session, run_id, helpers))


async def _connect(stack: AsyncExitStack, environ: Mapping[str, str]) -> Session:
    session = Session(await stack.enter_async_context(Client(environ)))
    session.host = (await session.call_once("hosts"))["hosts"][0]["name"]
    return session


@asynccontextmanager
async def _followed(
    session: Session, run_id: str, helpers: Sequence[asyncio.Task[None]]
) -> AsyncIterator[Asking]:
    run = Asking(session, await _read(session, run_id))
    run._helpers = helpers
    try:
        if run.settings.on and run._task["status"] == "pending":
            # Once the other host has taken it, this one may be shut.
            run._task = await _changed(session, run._task, HANDOVER_S)
        yield run
    finally:
        if run._task["status"] in OPEN and not run._detached:
            await run.stop()


async def _staff(
    stack: AsyncExitStack,
    session: Session,
    run_id: str,
    settings: Settings,
    environ: Mapping[str, str],
    origin: str,
) -> Sequence[asyncio.Task[None]]:
    """See that the run has a planner and workers, before anything is posted."""
    if settings.on:
        await _check_planner(session, settings.on, origin)
    host = settings.on or session.host
    own_workers = settings.workers or settings.simulate
    if not own_workers and not (await Crew.find(session, run_id, settings, host)).members:
        others = [m.name for m in await members(session, [WORKER]) if not m.takes_work_from(host)]
        hint = f" {others[0]} would, if its owner added --from {host}." if others else ""
        raise Conflict(
            f"No worker takes work from {host}.{hint} Start one with `swb worker --model MODEL`, "
            "or add --worker MODEL. --simulate needs no model."
        )
    if settings.on:
        return ()
    return await stack.enter_async_context(
        local.started(session.client, run_id, settings, environ, origin)
    )


async def _check_planner(session: Session, host: str, origin: str) -> None:
    names = [each["name"].lower() for each in (await session.call("hosts"))["hosts"]]
    if host.lower() not in names:
        raise InvalidArgument(f"No host is called {host!r}.{suggestion(host, names)}")
    if not any(
        each.takes_work_from(origin) for each in await members(session, [planner_tag(host)])
    ):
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


def _has_died(session: Session, task: Task) -> bool:
    """Whether a run's planner is a process of this host that agentd has yet to miss."""
    _, host, pid, _ = task["assigned_to"].split(":")
    return host == session.host and not psutil.pid_exists(int(pid))


async def _read(session: Session, run_id: str) -> Task:
    task: Task = (await session.call("task_wait", task_id=run_id, wait_seconds=0))["task"]
    return task


async def _changed(session: Session, task: Task, wait_s: float) -> Task:
    answer = await session.call(
        "task_wait", task_id=task["task_id"], status=task["status"], wait_seconds=wait_s
    )
    changed: Task = answer["task"]
    return changed
