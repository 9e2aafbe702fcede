"""A worker's session with agentd, which waits out a restart."""

import asyncio
from collections.abc import Callable
from typing import Any

from swb.client.methods import A
from swb.client.session import Session
from swb.protocol.errors import DaemonFailed, RateLimited, StorageFull, Unreachable

HARNESS = "worker"
FIRST_RETRY_GAP_S, LONGEST_RETRY_GAP_S = 0.05, 1.0
TRANSIENT = (DaemonFailed, RateLimited, StorageFull, Unreachable)
# A take or a retry whose answer was lost must not happen twice. A worker that can't register exits,
# and one that can't get a job's files gives the job back.
_TRIED_ONCE = ("task_take", "task_retry", "register", "fetch")


class RetryingSession(Session):
    """Repeats an operation until agentd accepts or refuses it, so it must be safe to repeat."""

    retries = True
    """False once its owner is stopping, and should not wait for agentd to come back."""

    async def perform(
        self,
        operation: str,
        fields: dict[str, Any],
        answer: type[A],
        on_retry: Callable[[], None] = lambda: None,
    ) -> A:
        gap_s = FIRST_RETRY_GAP_S
        while True:
            try:
                return await super().perform(operation, fields, answer)
            except TRANSIENT:
                if not self.retries or operation in _TRIED_ONCE:
                    raise
            on_retry()
            await asyncio.sleep(gap_s)
            gap_s = min(2 * gap_s, LONGEST_RETRY_GAP_S)
