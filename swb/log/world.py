"""Everything that a host takes from outside. The simulator replaces it, and nothing else."""

import asyncio
import logging
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

from ulid import ULID

# Timers must count through suspend. macOS has no CLOCK_BOOTTIME, but its CLOCK_MONOTONIC does.
_STEADY_CLOCK: int = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class World:
    def __init__(self) -> None:
        # A thread of its own, because slow DNS lookups can fill asyncio's.
        self._committer = ThreadPoolExecutor(1, "commit")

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

    async def commit(self, db: sqlite3.Connection) -> None:
        await asyncio.get_running_loop().run_in_executor(self._committer, db.commit)

    def close(self) -> None:
        """Wait for a commit that is still syncing."""
        self._committer.shutdown()

    def report(self, error: BaseException) -> None:
        """A failure in background work, which has no caller to tell."""
        logging.getLogger("swb").error("background work failed: %s", error, exc_info=error)
