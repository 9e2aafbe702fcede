"""Everything that a host takes from outside. The simulator replaces it, and nothing else."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import TypeVar

from ulid import ULID

T = TypeVar("T")

# Timers must count through suspend. macOS has no CLOCK_BOOTTIME, but its CLOCK_MONOTONIC does.
_STEADY_CLOCK: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class World:
    def wall_ms(self) -> int:
        """For display. It may be wrong, and may jump either way."""
        return time.time_ns() // 1_000_000

    def steady_ms(self) -> float:
        """For timers within one run of the daemon."""
        return time.clock_gettime(_STEADY_CLOCK) * 1000

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def ulid(self) -> str:
        return str(ULID())

    async def off_loop(self, blocking: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(None, blocking)

    def report(self, error: BaseException) -> None:
        """A failure in background work, which has no caller to tell."""
        logging.getLogger("swb").error("background work failed: %s", error, exc_info=error)
