"""The typed client: a session with a method for each operation."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping, Sequence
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
        sources: list[AsyncIterator[Envelope | TaskRow]] = [self._mail(), self._tasks()]
        polls = {asyncio.ensure_future(anext(source)): source for source in sources}
        try:
            while True:
                done, _ = await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED)
                source = polls.pop(poll := done.pop())
                yield poll.result()
                polls[asyncio.ensure_future(anext(source))] = source
        finally:
            for poll in polls:
                poll.cancel()

    async def _mail(self) -> AsyncIterator[Envelope]:
        after = 0
        while True:
            inbox = await self.inbox(after=after, wait_seconds=WAIT_SECONDS)
            after = inbox.next_after
            for message in inbox.messages:
                if message.from_.startswith(f"{NOTICES}:"):
                    await self.ack(message.msg_id)
                else:
                    yield message

    async def _tasks(self) -> AsyncIterator[TaskRow]:
        while True:
            if task := (await self.task_take(wait_seconds=WAIT_SECONDS)).task:
                yield task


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
