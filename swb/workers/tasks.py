"""Taking tasks, hearing when one is taken away, and getting each result to agentd."""

import asyncio
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from ulid import ULID

from swb.protocol.errors import InvalidArgument, NotFound, SwbError, TooLarge
from swb.protocol.limits import WAIT_SECONDS
from swb.protocol.text import one_line
from swb.protocol.usage import by_model, total_tokens, total_usd
from swb.workers import brief
from swb.workers.backend import Job, Options, Usage
from swb.workers.desk import Desk, Ending, cost_in_words
from swb.workers.session import PASSING, Session

log = logging.getLogger(__name__)

FIRST_REST_S, LONGEST_REST_S = 15, 600
"""After giving a task back, a worker takes none for a while, so that another gets it."""
QUICK_JOB_S = 0.05
"""A job that ends sooner than this is not worth watching for a cancel."""

Task = dict[str, Any]
_STOPPED = Ending("pending", note="Its worker stopped.")


def _attempt(task: Task) -> tuple[str, object]:
    return task["task_id"], task.get("attempt")


class TaskLoop:
    def __init__(self, session: Session, desk: Desk) -> None:
        self._session = session
        self._desk = desk
        self._held: dict[tuple[str, object], asyncio.Task[None]] = {}
        self._rest_s = 0.0
        self._rest_until = 0.0

    async def run(self) -> None:
        for path, update in self._desk.folder.unsent_results():
            await self._send(update, path)
        for task in await self._granted_unheard():
            await self._report_death(task)
        while True:
            try:
                await self._take_until_interrupted()
            except PASSING as error:
                log.warning("Can't take tasks for now: %s", error)
                await asyncio.sleep(1)
            for task in await self._granted_unheard():
                self._hold(task)

    async def give_back_unheard(self) -> None:
        for task in await self._granted_unheard():
            await self._report(task, Job(""), _STOPPED)

    async def _report_death(self, task: Task) -> None:
        """An earlier process of this name died with the task, and may have spent all it could."""
        job = Job("")
        with suppress(msgspec.ValidationError):
            left = _what_is_left(task)
            if left.max_tokens or left.max_cost_usd:
                model = self._desk.backend.model or self._desk.backend.name
                job.usage.append(Usage(model, left.max_tokens or 0, 0, left.max_cost_usd))
        await self._report(task, job, Ending("failed", note="Its worker died."))

    async def _take_until_interrupted(self) -> None:
        while True:
            if len(self._held) >= self._desk.concurrency:
                await asyncio.wait(self._held.values(), return_when=asyncio.FIRST_COMPLETED)
            elif (rest_s := self._rest_until - time.monotonic()) > 0:
                await asyncio.sleep(rest_s)
            else:
                answer = await self._session.call_once(
                    "task_take", me=self._session.agent_id, wait_seconds=WAIT_SECONDS
                )
                if task := answer.get("task"):
                    self._hold(task)

    async def _granted_unheard(self) -> list[Task]:
        """A grant's answer is lost if agentd, or this worker, stops at that moment."""
        # Taken first, because work that ends while the question is under way is in its answer.
        known = set(self._held)
        mine = await self._session.call(
            "tasks", assigned_to=self._session.agent_id, status="in_progress", limit=1000
        )
        unheard = [task["task_id"] for task in mine["tasks"] if _attempt(task) not in known]
        return [await self._in_full(task_id) for task_id in unheard]

    async def _in_full(self, task_id: str) -> Task:
        task: Task = (await self._session.call("task_show", task_id=task_id))["task"]
        return task

    def _hold(self, task: Task) -> None:
        if _attempt(task) in self._held:
            return
        work = self._held[_attempt(task)] = self._desk.begin(self._do(task))
        work.add_done_callback(lambda _: self._held.pop(_attempt(task)))

    async def _do(self, task: Task) -> None:
        log.info("Took %s: %s", task["task_id"], one_line(task["title"], 80))
        job = Job("", task=task, agent_id=self._session.agent_id)
        if time.monotonic() < self._rest_until:
            return await self._report(task, job, Ending("pending", note="Its worker is resting."))
        try:
            await self._prepare(job, task)
        except PASSING:
            return await self._report(task, job, _STOPPED)
        except (SwbError, msgspec.ValidationError) as error:
            return await self._report(task, job, Ending("failed", note=f"Can't start it: {error}"))
        return await self._report(task, job, await self._see_through(job, task))

    async def _prepare(self, job: Job, task: Task) -> None:
        job.options = _what_is_left(task)
        for each in task.get("dependencies", ()):
            # A very wide fan-in comes shortened, and a program must not work from a part.
            if each.get("result_cut") and self._desk.backend.is_program:
                each["result"] = (await self._in_full(each["task_id"]))["result"]
        inputs = [
            brief.Input(f"result of {each['title']}", each["result"] or "", each.get("summary", ""))
            for each in task.get("dependencies", ())
        ]
        for name in task.get("documents", ()):
            document = await self._session.call("doc_get", name=name)
            inputs.append(brief.Input(f"document {name}", document.get("text", "")))
        if self._desk.backend.is_program:
            job.prompt = brief.for_program(task, inputs)
        else:
            job.prompt = brief.for_model(task, inputs, job.options.dependency_bytes)

    async def _see_through(self, job: Job, task: Task) -> Ending | None:
        """None if the task was taken away."""
        performing = self._desk.perform(job, task["created_by"])
        watching = asyncio.create_task(self._cancel_when_taken_away(task, performing))
        try:
            await asyncio.wait([performing])
        finally:
            watching.cancel()
        if performing.cancelled():
            return None if watching.done() and watching.result() else _STOPPED
        ending = performing.result()
        if ending.status != "pending":
            self._rest_s = 0
        elif time.monotonic() >= self._rest_until:
            self._rest_s = min(max(2 * self._rest_s, FIRST_REST_S), LONGEST_REST_S)
            self._rest_until = time.monotonic() + self._rest_s
            log.warning("Taking no tasks for %d s.", self._rest_s)
        return ending

    async def _cancel_when_taken_away(self, task: Task, performing: asyncio.Task[Ending]) -> bool:
        await asyncio.sleep(QUICK_JOB_S)
        now = task
        try:
            with suppress(NotFound):
                while now["status"] == "in_progress" and _attempt(now) == _attempt(task):
                    answer = await self._session.call(
                        "task_wait",
                        task_id=task["task_id"],
                        attempt=task["attempt"],
                        status="in_progress",
                        wait_seconds=WAIT_SECONDS,
                    )
                    now = answer["task"]
        except PASSING:
            return False
        return performing.cancel()

    async def _report(self, task: Task, job: Job, ending: Ending | None) -> None:
        update = {"task_id": task["task_id"], "attempt": task["attempt"]}
        update["usage"] = msgspec.to_builtins(by_model(job.usage))
        if ending:
            update |= {name: value for name, value in vars(ending).items() if value}
        status = ending.status.replace("pending", "given back") if ending else "cancelled"
        log.info("%s %s%s. %s", task["task_id"], status, cost_in_words(job), update.get("note", ""))
        if ending or job.usage:
            await self._send(update)

    async def _send(self, update: dict[str, Any], kept: Path | None = None) -> None:
        """A result goes to disk if agentd does not take it at once."""

        def keep() -> None:
            nonlocal kept
            # agentd may be refusing it because the disk is full. Then memory has to do.
            with suppress(OSError):
                kept = kept or self._desk.folder.keep_result(update)

        try:
            await self._session.call(
                "task_update", on_delay=keep, me=self._session.agent_id, **update
            )
        except asyncio.CancelledError:
            keep()
            raise
        except PASSING:
            keep()
            fate = "kept for this worker's next start" if kept else "lost: it can't be written"
            log.warning("The result of %s is %s.", update["task_id"], fate)
        except SwbError as error:
            keep()
            refused = kept and kept.rename(kept.with_name(f"refused-{ULID()}.json"))
            log.warning("%s What was refused is %s", error, f"in {refused}" if kept else "lost.")
            if "status" in update:
                await self._make_up_for(update, error)
        else:
            if kept:
                kept.unlink()

    async def _make_up_for(self, update: dict[str, Any], refusal: SwbError) -> None:
        """What was spent still counts, and a task that is still ours must not hang."""
        attempt = {name: update[name] for name in ("task_id", "attempt")}
        changes: list[dict[str, Any]] = [{"usage": update["usage"]}] if update["usage"] else []
        if isinstance(refusal, InvalidArgument | TooLarge):
            changes.append({"status": "failed", "note": f"Its result was refused: {refusal}"})
        for change in changes:
            with suppress(SwbError):
                me = self._session.agent_id
                await self._session.call("task_update", me=me, **attempt, **change)


def _what_is_left(task: Task) -> Options:
    """A task's limits cover all of its attempts."""
    options = msgspec.convert(task.get("options") or {}, Options)
    earlier = msgspec.convert(task.get("usage") or [], list[Usage])
    if options.max_tokens is not None:
        options = replace(options, max_tokens=max(options.max_tokens - total_tokens(earlier), 0))
    if options.max_cost_usd is not None:
        dollars = max(options.max_cost_usd - total_usd(earlier), 0)
        options = replace(options, max_cost_usd=dollars)
    return options
