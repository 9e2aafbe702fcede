"""A worker's limit on what it spends in a day, by its own host's calendar.

Each job gets a share of what is left, so that jobs which run at once can't pass it together.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import date
from pathlib import Path

import msgspec

from swb.protocol.errors import InvalidArgument
from swb.protocol.usage import total_usd
from swb.system import files
from swb.workers.backend import Job

log = logging.getLogger(__name__)

SAVE_EVERY_S = 0.2
CUT_OFF_KEPT = 100


class _Day(msgspec.Struct):
    day: date
    spent_usd: float = 0
    ran_short: bool = False  # A job needed more than was left.
    cut_off: list[str] = []  # The latest tasks that did, on any day.


class DailyLimit:
    def __init__(self, max_usd: float, path: Path, concurrency: int) -> None:
        self.max_usd, self._path, self._concurrency = max_usd, path, concurrency
        self._shares = concurrency  # How many parts what is left is divided into.
        self._too_little = False  # All that is left has proved too little for a job.
        self._alone = False  # The day began with one share, and no job has completed yet.
        self._unspent: dict[int, float] = {}  # Of each running job's share.
        self._released = asyncio.Event()
        self._today = _Day(date.today())
        try:
            with suppress(FileNotFoundError):
                self._today = msgspec.json.decode(path.read_bytes(), type=_Day)
        except (OSError, msgspec.DecodeError) as error:
            raise InvalidArgument(
                f"Can't read today's spending from {path}: {error}. Delete it to count from 0."
            ) from None

    @property
    def left_usd(self) -> float:
        self._turn_day()
        return 0 if self._too_little else max(self.max_usd - self._today.spent_usd, 0)

    @asynccontextmanager
    async def share(self, job: Job) -> AsyncIterator[float]:
        """Wait until there is room for a job. Gives what it may spend, and counts what it does."""
        left_usd = self.left_usd  # Read first, since a new day changes the number of shares.
        while len(self._unspent) >= self._shares:
            self._released.clear()
            await self._released.wait()
            left_usd = self.left_usd
        free_usd = max(left_usd - sum(self._unspent.values()), 0)
        share_usd = self._unspent[id(job)] = free_usd / (self._shares - len(self._unspent))
        counted_usd = 0.0

        def count() -> None:
            nonlocal counted_usd
            if (used_usd := total_usd(job.usage)) != counted_usd:
                self._add(used_usd - counted_usd)
                counted_usd, self._unspent[id(job)] = used_usd, max(share_usd - used_usd, 0)

        async def keep_counting() -> None:
            # As the job runs, so that a worker that is killed doesn't forget it.
            while True:
                await asyncio.sleep(SAVE_EVERY_S)
                count()

        counting = asyncio.create_task(keep_counting())
        try:
            yield share_usd
            if self._alone:
                self._shares, self._alone = self._concurrency, False
        finally:
            counting.cancel()
            count()
            del self._unspent[id(job)]
            self._released.set()

    def share_was_too_small(self, job: Job, share_usd: float) -> bool:
        """Run fewer jobs at once, or none if no larger share is left. False if it's time to fail.

        Smaller jobs may always come first, so a task gets the rest of a day only twice.
        """
        self._too_little = self._today.ran_short = self.left_usd <= share_usd
        self._shares = max(self._shares // 2, 1)
        is_second_time = False
        if self._too_little and job.task:
            this_round = f"{job.task.task_id}/{job.task.retries}"
            is_second_time = this_round in self._today.cut_off
            self._today.cut_off = [*self._today.cut_off, this_round][-CUT_OFF_KEPT:]
        self._save()
        return not is_second_time

    def _turn_day(self) -> None:
        if (today := date.today()) > self._today.day:
            # With the same shares as yesterday, the same job would be cut off every day.
            self._alone = self._today.ran_short
            self._shares = 1 if self._alone else self._concurrency
            self._today, self._too_little = _Day(today, cut_off=self._today.cut_off), False
        # After the clock is set back, the count goes on, and ends at the next midnight.
        self._today.day = today

    def _add(self, usd: float) -> None:
        self._turn_day()
        self._today.spent_usd += usd
        self._save()

    def _save(self) -> None:
        try:
            files.write_atomically(self._path, msgspec.json.encode(self._today))
        except OSError as error:
            log.warning("A restart would forget some of today's spending: %s", error)
