"""A worker's session with agentd, which waits out a restart."""

import asyncio
from collections.abc import Callable
from typing import Any

from swb.client import Client
from swb.protocol.errors import DaemonFailed, RateLimited, StorageFull, Unreachable, Unregistered

HARNESS = "worker"
FIRST_RETRY_GAP_S, LONGEST_RETRY_GAP_S = 0.05, 1.0
PASSING = (DaemonFailed, RateLimited, StorageFull, Unreachable)


class Session:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._registration: dict[str, Any] = {}
        self.agent_id = self.host = ""
        self.patient = True
        """False once the worker is leaving, and should not wait for agentd to come back."""

    async def register(self, **changes: Any) -> None:
        self._registration |= changes
        answer = await self.client.call("register", harness=HARNESS, **self._registration)
        self.agent_id, self.host = answer["agent_id"], answer["host"]

    async def call_once(self, operation: str, **fields: Any) -> dict[str, Any]:
        try:
            return await self.client.call(operation, **fields)
        except Unregistered:
            # A host that was restored from a backup has forgotten this session.
            await self.register()
            return await self.client.call(operation, **fields)

    async def call(
        self, operation: str, *, on_delay: Callable[[], object] | None = None, **fields: Any
    ) -> dict[str, Any]:
        """Keep trying until agentd gives a verdict, so the operation must be safe to repeat."""
        gap_s = FIRST_RETRY_GAP_S
        while True:
            try:
                return await self.call_once(operation, **fields)
            except PASSING:
                if not self.patient:
                    raise
            if on_delay:
                on_delay()
            await asyncio.sleep(gap_s)
            gap_s = min(2 * gap_s, LONGEST_RETRY_GAP_S)
