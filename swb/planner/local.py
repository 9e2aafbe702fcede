"""The workers that live in the asking process, for as long as one run does."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from swb.client import Client
from swb.planner.backend import PlannerBackend
from swb.planner.crew import run_tag
from swb.planner.shapes import Settings
from swb.planner.simulated import SimulatedBackend
from swb.system import processes
from swb.workers.backend import Backend, Job, JobFailed
from swb.workers.profile import backend_for, load
from swb.workers.worker import Worker


class _ForOneRun(Backend):
    """A model that spends only on the run's own tasks, where the ledger sees it."""

    def __init__(self, inner: Backend, run_id: str) -> None:
        self._inner = inner
        self.name, self.model, self.role_tags = inner.name, inner.model, inner.role_tags
        self.tags = [*inner.tags, run_tag(run_id), f"only:{run_tag(run_id)}"]

    def opened(self) -> AbstractAsyncContextManager[None]:  # type: ignore[override]
        return self._inner.opened()

    async def run(self, job: Job) -> str:
        if job.task is None:
            raise JobFailed("This worker serves one run of `swb ask`, and answers no mail.")
        return await self._inner.run(job)


@contextmanager
def _passing_folder() -> Iterator[Path]:
    """It holds the run's conversations, so it goes even if this process is killed."""
    with TemporaryDirectory(prefix="swb-ask-") as folder:
        sweeper = processes.watchdog('read -r _; rm -rf -- "$0"', folder)
        try:
            yield Path(folder)
        finally:
            sweeper.kill()
            sweeper.communicate()


@asynccontextmanager
async def started(
    client: Client, run_id: str, settings: Settings, environ: Mapping[str, str], origin: str
) -> AsyncIterator[Sequence[asyncio.Task[None]]]:
    """Run a planner and the run's own workers. `origin` is the host that posted the run."""
    models = [await backend_for(load({"model": model})) for model in settings.workers]
    models += [SimulatedBackend()] if settings.simulate else []
    planner = PlannerBackend(run_id, environ)
    # New names each time: a worker of an old name would take up what that one held when it died.
    prefix = f"ask-{secrets.token_hex(3)}"
    with _passing_folder() as state_dir:
        workers = [
            Worker(client, planner, state_dir=state_dir, name=prefix, from_hosts=[origin]),
            *(
                Worker(
                    client,
                    _ForOneRun(model, run_id),
                    state_dir=state_dir,
                    name=f"{prefix}-{number}",
                    concurrency=settings.limits.parallel,
                )
                for number, model in enumerate(models, 1)
            ),
        ]
        running: list[asyncio.Task[None]] = []
        try:
            # The planner comes last, so that it finds the whole crew.
            for worker in reversed(workers):
                running.append(asyncio.create_task(worker.run()))
                await first_of(worker.ready.wait(), running)
            yield running
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)


async def first_of(wanted: Awaitable[object], helpers: Sequence[asyncio.Task[None]]) -> None:
    """Wait for `wanted`, unless one of the tasks that it relies on fails first."""
    waiting = asyncio.ensure_future(wanted)
    try:
        done, _ = await asyncio.wait([waiting, *helpers], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
    for task in done:
        task.result()
