"""A worker's life: take a name, register, do tasks and answer mail, and leave nothing behind."""

import asyncio
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from swb.client import Client
from swb.client.session import Session
from swb.protocol.errors import Conflict, SwbError
from swb.protocol.tags import ANY_HOST, FROM
from swb.protocol.text import suggestion
from swb.workers.backend import Backend
from swb.workers.folder import WorkerFolder
from swb.workers.mail import MailLoop
from swb.workers.runner import JobRunner
from swb.workers.session import HARNESS, RetryingSession
from swb.workers.tasks import TaskLoop

log = logging.getLogger(__name__)

GRACE_S = 5
"""How long running work may go on after `stop()`."""
SHUTDOWN_S = 12
"""For ending children and reporting. With `GRACE_S`, it fits a service manager's 20 s."""


class Worker:
    """A session that does tasks and answers mail through a back end.

    Without `conversation`, each task starts afresh, and mail follows up on whatever was last done
    for its sender. With it, everything is one conversation, kept under that label.
    """

    def __init__(
        self,
        client: Client,
        backend: Backend,
        *,
        state_dir: Path,
        name: str | None = None,
        tags: Sequence[str] = (),
        from_hosts: Sequence[str] = (),
        concurrency: int | None = None,
        timeout_s: float | None = None,
        conversation: str | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.name = name or ""
        self.session = RetryingSession(client)
        self.ready = asyncio.Event()
        """Set once the worker is on the roster."""
        self._backend = backend
        self._state_dir = state_dir
        self._tags = tags
        self._from_hosts = [host.lower() for host in from_hosts]
        self._concurrency = 1 if conversation else concurrency or backend.concurrency
        self._timeout_s = timeout_s
        self._conversation = conversation
        self._cwd = cwd
        self._stopping = asyncio.Event()

    async def run(self) -> None:
        """Work until `stop()`. Cancelling it gives running tasks back at once."""
        with self._own_folder() as folder:
            async with self._backend.opened():
                await self._register()
                runner = JobRunner(
                    self._backend, folder, self._concurrency, self._timeout_s, self._conversation
                )
                tasks = TaskLoop(self.session, runner)
                mail = MailLoop(self.session, runner, self._from_hosts)
                try:
                    await self._serve(tasks, mail, runner)
                finally:
                    await self._leave(tasks, runner)

    def stop(self) -> None:
        """Take nothing more, and give back what has not finished in `GRACE_S`."""
        self._stopping.set()

    @contextmanager
    def _own_folder(self) -> Iterator[WorkerFolder]:
        base = re.sub(r"[^a-z0-9._-]+", "-", self._backend.name.lower())[:48]
        names = (f"{base}-{number}" if number > 1 else base for number in count(1))
        with ExitStack() as held:
            for name in [self.name] if self.name else names:
                folder = WorkerFolder(self._state_dir, name)
                try:
                    held.enter_context(folder.locked())
                    break
                except Conflict:
                    if self.name:
                        raise
            self.name = folder.name
            yield folder

    async def _register(self) -> None:
        # Without retries, so that a worker that can't reach agentd says so and exits.
        hosts = [host.name.lower() for host in (await Session(self.session.client).hosts()).hosts]
        for unknown in set(self._from_hosts) - {*hosts, ANY_HOST}:
            log.warning("No host is called %r.%s", unknown, suggestion(unknown, hosts))
        hint = "" if self._from_hosts else " Add others with --from HOST, or --from any."
        # This host is listed first.
        sources = self._from_hosts = self._from_hosts or hosts[:1]
        source_tags = [] if ANY_HOST in sources else [FROM + host for host in sources]
        me = await self.session.register(
            harness=HARNESS,
            session_id=self.name.lower(),
            pid=os.getpid(),
            name=self.name,
            cwd=str(self._cwd) if self._cwd else None,
            model=self._backend.model or "",
            capabilities=[*self._backend.role_tags, *self._backend.tags, *self._tags, *source_tags],
        )
        in_words = f"{', '.join(sources)} only" if source_tags else "any host"
        log.info("%s@%s takes work from %s.%s", self.name, me.host, in_words, hint)
        self.ready.set()

    async def _serve(self, tasks: TaskLoop, mail: MailLoop, runner: JobRunner) -> None:
        loops = [asyncio.create_task(c) for c in (tasks.run(), mail.run(), self._stopping.wait())]
        try:
            done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for loop in loops:
                loop.cancel()
        for loop in done:
            loop.result()
        if runner.in_flight:
            log.info("Stopping. Running work has %d s to finish.", GRACE_S)
            await asyncio.wait(runner.in_flight, timeout=GRACE_S)

    async def _leave(self, tasks: TaskLoop, runner: JobRunner) -> None:
        self.session.retries = False
        with suppress(TimeoutError, SwbError):
            async with asyncio.timeout(SHUTDOWN_S):
                await runner.cancel_all()
                await tasks.give_back_missed_grants()
                await self.session.end()
