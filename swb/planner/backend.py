"""The planner as a worker: its tasks are runs, and it calls no model of its own."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import msgspec

from swb.client import Client
from swb.planner import report
from swb.planner.calls import Task
from swb.planner.conductor import Conductor, Stopped
from swb.planner.crew import planner_tag
from swb.planner.run import Run
from swb.planner.shapes import Settings
from swb.protocol.errors import Conflict, InvalidArgument
from swb.workers.backend import Backend, Job, JobFailed
from swb.workers.session import Session

SETTINGS = "ask"
"""Their key in the options of a run's task."""
_CANCEL_ARRIVES_S = 5


def run_of(task: Task) -> Run:
    """A run's state before any of its calls is read."""
    try:
        settings = msgspec.convert(task["options"][SETTINGS], Settings)
    except (KeyError, msgspec.ValidationError):
        raise InvalidArgument(f"Task {task['task_id']} is not a run of `swb ask`.") from None
    return Run(task["task_id"], task.get("description", ""), settings, task.get("attempt", ""))


class PlannerBackend(Backend):
    name = "planner"
    concurrency = 16

    def __init__(self, run_id: str | None = None, environ: Mapping[str, str] = os.environ) -> None:
        """It conducts one run or, with no `run_id`, those that are sent to its host."""
        self._run_id = run_id
        self._client = Client(environ)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self._client:
            self._host = (await self._client.call("hosts"))["hosts"][0]["name"]
            tag = planner_tag(self._run_id or self._host)
            self.role_tags = (tag, f"only:{tag}")
            yield

    async def run(self, job: Job) -> str:
        if job.task is None:
            raise JobFailed(f"A planner answers no mail. Use `swb ask --on {self._host} GOAL`.")
        session = Session(self._client)
        session.agent_id, session.host = job.task["assigned_to"], self._host
        try:
            run = run_of(job.task)
        except InvalidArgument as error:
            raise JobFailed(str(error)) from None
        try:
            await Conductor(session, run).conduct()
        except Stopped as stopped:
            # An answer that lacks only its review stands, as it would if the reviewer had failed.
            if not (run.final and run.final.unreviewed):
                raise JobFailed(str(stopped)) from None
        except Conflict as error:
            # The run was cancelled while a call was being posted, and the worker loop will say so.
            await asyncio.sleep(_CANCEL_ARRIVES_S)
            raise JobFailed(str(error)) from None
        return report.answer(run)
