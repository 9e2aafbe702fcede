"""The planner as a worker: its tasks are runs, and it calls no model of its own."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import msgspec

from swb.client import Client
from swb.client.session import Session
from swb.features.tasks import TaskRow
from swb.planner import report
from swb.planner.orchestrator import Orchestrator, Stopped
from swb.planner.pool import planner_tag
from swb.planner.run import Run
from swb.planner.shapes import Settings
from swb.protocol.errors import Conflict, InvalidArgument
from swb.protocol.tags import ONLY
from swb.workers.backend import Backend, Job, JobFailed
from swb.workers.session import RetryingSession

SETTINGS_KEY = "ask"
"""Where the options of a run's task hold its `Settings`."""
_CANCEL_ARRIVES_S = 5


async def host_name(client: Client) -> str:
    """Without retries, so that a program that can't reach agentd says so at its start."""
    return (await Session(client).hosts()).hosts[0].name


def run_of(task: TaskRow) -> Run:
    """A run's state before any of its calls is read."""
    try:
        settings = msgspec.convert(task.options[SETTINGS_KEY], Settings)
    except (KeyError, msgspec.ValidationError):
        raise InvalidArgument(f"Task {task.task_id} is not a run of `swb ask`.") from None
    return Run(task.task_id, task.description, settings, task.attempt or "")


class PlannerBackend(Backend):
    name = "planner"
    concurrency = 16
    timeout_s = 12 * 3600  # A run is many calls, each with a limit of its own.

    def __init__(self, run_id: str | None = None, environ: Mapping[str, str] = os.environ) -> None:
        """It drives one run or, with no `run_id`, those that are sent to its host."""
        self._run_id = run_id
        self._client = Client(environ)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with self._client:
            self._host = await host_name(self._client)
            tag = planner_tag(self._run_id or self._host)
            self.role_tags = (tag, ONLY + tag)
            self.mail_refusal = f"A planner answers no mail. Use `swb ask --on {self._host} GOAL`."
            yield

    async def run(self, job: Job) -> str:
        assert job.task
        try:
            run = run_of(job.task)
            await Orchestrator(RetryingSession(self._client, job.agent_id), run, self._host).drive()
        except InvalidArgument as error:
            raise JobFailed(str(error)) from None
        except Stopped as stopped:
            # An answer that lacks only its review is used, as it is when the reviewer fails.
            if not (run.final and run.final.unreviewed):
                raise JobFailed(str(stopped)) from None
        except Conflict as error:
            # The run was cancelled while a call was being posted, and the worker loop will say so.
            await asyncio.sleep(_CANCEL_ARRIVES_S)
            raise JobFailed(str(error)) from None
        return report.answer(run)
