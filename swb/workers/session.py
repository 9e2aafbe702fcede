"""A worker's session with agentd, which waits out a restart."""

import asyncio
import logging
from collections.abc import Callable
from itertools import count
from typing import Any

from swb.client import Client
from swb.protocol.errors import DaemonFailed, RateLimited, StorageFull, Unreachable, Unregistered

log = logging.getLogger(__name__)

HARNESS = "worker"
LONGEST_RETRY_GAP_S = 2
PASSING = (DaemonFailed, RateLimited, StorageFull, Unreachable)


class Session:
    def __init__(self, client: Client, registration: dict[str, Any]) -> None:
        self._client = client
        self._registration = registration
        self.agent_id = self.host = ""

    async def register(self, **changes: Any) -> None:
        self._registration |= changes
        answer = await self._client.call("register", harness=HARNESS, **self._registration)
        self.agent_id, self.host = answer["agent_id"], answer["host"]

    async def call(
        self, operation: str, *, on_delay: Callable[[], object] | None = None, **fields: Any
    ) -> dict[str, Any]:
        """Keep trying until agentd gives a verdict, so the operation must be safe to repeat."""
        forgotten = False
        for failures in count():
            try:
                if forgotten:
                    await self.register()
                return await self._client.call(operation, **fields)
            except Unregistered:
                if forgotten:
                    raise
                forgotten = True
            except PASSING as error:
                if not failures:
                    log.warning("%s will be tried again: %s", operation, error)
                    if on_delay:
                        on_delay()
                await asyncio.sleep(min(0.05 * 2 ** min(failures, 10), LONGEST_RETRY_GAP_S))
        raise AssertionError
