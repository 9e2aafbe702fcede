"""The typed client: a session with a method for each operation."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from swb.client import Client
from swb.client.methods import A
from swb.client.operations import Operations
from swb.features.sessions import NOTICES, OPERATOR, shapes
from swb.features.tasks import TaskRow
from swb.protocol.envelope import Envelope
from swb.protocol.errors import SwbError, Unregistered
from swb.protocol.limits import WAIT_SECONDS

__all__ = ["Envelope", "Session", "TaskRow", "registered"]

log = logging.getLogger(__name__)


class Session(Operations):
    """Acts as `agent_id`, until `register` gives it an id of its own."""

    def __init__(self, client: Client, agent_id: str = OPERATOR) -> None:
        self.client = client
        self.agent_id = agent_id
        self._registration: dict[str, Any] = {}

    async def perform(self, operation: str, fields: dict[str, Any], answer: type[A]) -> A:
        try:
            result = await self.client.post(operation, fields, answer)
        except Unregistered:
            if not self._registration:
                raise
            # A host that was restored from a backup has forgotten this session.
            await self.client.call("register", **self._registration)
            result = await self.client.post(operation, fields, answer)
        if operation == "register" and isinstance(result, shapes.Registered):
            self._registration, self.agent_id = fields, result.agent_id
        return result

    async def work(self) -> AsyncIterator[Envelope | TaskRow]:
        """Each message that arrives, and each task as it is taken, until the loop is left."""
        after = 0
        while True:
            reading = asyncio.create_task(self.inbox(after=after, wait_seconds=WAIT_SECONDS))
            try:
                while not reading.done():
                    if task := await self._take_before(reading):
                        yield task
            finally:
                reading.cancel()
            after = reading.result().next_after
            for message in reading.result().messages:
                if message.from_.startswith(f"{NOTICES}:"):
                    log.warning("swb: %s", message.body)
                    await self.ack(message.msg_id)
                else:
                    yield message

    async def held_tasks(self, but: Collection[str | None] = ()) -> list[TaskRow]:
        """The tasks that this session is working on, but for the attempts with the given ids."""
        held = await self.tasks(assigned_to=self.agent_id, status="in_progress", limit=1000)
        return [task for task in held.tasks if task.attempt not in but]

    async def _take_before(self, reading: asyncio.Task[Any]) -> TaskRow | None:
        """Wait for a task until `reading` ends, so that none is held while mail is handled."""
        known = {task.attempt for task in await self.held_tasks()}
        taking, task = asyncio.create_task(self.task_take(wait_seconds=WAIT_SECONDS)), None
        try:
            await asyncio.wait([taking, reading], return_when=asyncio.FIRST_COMPLETED)
            task = taking.result().task if taking.done() else None
        finally:
            if task is None:
                # A task may have been granted just as we stopped listening.
                taking.cancel()
                with suppress(SwbError):
                    for missed in await self.held_tasks(but=known):
                        await self.task_update(missed.task_id, "pending", attempt=missed.attempt)
        return task


@asynccontextmanager
async def registered(
    name: str, tags: Sequence[str] = (), environ: Mapping[str, str] = os.environ
) -> AsyncIterator[Session]:
    """This process as a session on the roster, for as long as the block lasts."""
    async with Client(environ) as client:
        session = Session(client)
        await session.register("script", name, os.getpid(), name=name, capabilities=list(tags))
        try:
            yield session
        finally:
            with suppress(SwbError):
                await session.end()
