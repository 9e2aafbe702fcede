"""Group commit: many writes share one transaction, one signature and one sync."""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from swb.log.checkpoints import Checkpoints
from swb.log.database import explained, is_busy, is_corruption, is_storage_failure
from swb.log.failures import RunAgain
from swb.log.store import Changes, Log

T = TypeVar("T")

# With this many writers, a commit waits a moment for the rest. Fewer never wait.
MANY_WRITERS = 4
GATHER_S = 0.001
# A transaction stops taking writes here, so that nothing else waits long for the loop.
BATCH_EVENTS = 128
SETTLE_PASSES = 20
BATCH_WRITES = 64
BATCH_BYTES = 512 * 1024
LOCK_TIMEOUT_MS = 5000


class Write(NamedTuple):
    decide: Callable[[], Any]
    answer: "asyncio.Future[Any]"


class Writer:
    def __init__(
        self, log: Log, reader: sqlite3.Connection, on_commit: Callable[[Changes], None]
    ) -> None:
        self._log = log
        self._reader = reader
        self._checkpoints = Checkpoints(log.db)
        self._on_commit = on_commit
        self._queue: deque[Write] = deque()
        self._wanted = asyncio.Event()
        self._expected = 0  # How many writes the next commit will probably have.
        self._pruned = self._shrink_due = False
        self._between: list[Write] = []

    def write(self, decide: Callable[[], T]) -> "asyncio.Future[T]":
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append(Write(decide, answer))
        if len(self._queue) == 1 or len(self._queue) >= self._expected:
            self._wanted.set()
        return answer

    def between_commits(self, work: Callable[[Checkpoints], T]) -> "asyncio.Future[T]":
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._between.append(Write(partial(work, self._checkpoints), answer))
        self._wanted.set()
        return answer

    def shrink_soon(self) -> None:
        """If anything was pruned, give its disk space back once no write is waiting."""
        self._shrink_due, self._pruned = self._shrink_due or self._pruned, False
        self._wanted.set()

    async def run(self) -> None:
        self._log.db.execute("PRAGMA busy_timeout = 0")
        try:
            while True:
                while self._between:
                    write = self._between.pop()
                    _answer(write, write.decide(), None)
                if not self._queue:
                    if self._shrink_due:
                        self._shrink_due = False
                        self._checkpoints.shrink()
                    self._wanted.clear()
                    await self._wanted.wait()
                    continue
                await self._gather()
                await self._commit_batch()
                if self._checkpoints.is_due():
                    await asyncio.to_thread(self._checkpoints.run)
        finally:
            for write in (*self._queue, *self._between):
                write.answer.cancel()

    async def _gather(self) -> None:
        """Let more writes join the commit."""
        if MANY_WRITERS <= self._expected > len(self._queue):
            # The callers that were just answered are about to write again, and one commit for all
            # of them is quicker than two.
            self._wanted.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(GATHER_S):
                    await self._wanted.wait()
        self._expected = 0
        queued = 0
        while queued < len(self._queue) < BATCH_WRITES:
            queued = len(self._queue)
            await asyncio.sleep(0)

    async def _commit_batch(self) -> None:
        log = self._log
        batch: list[tuple[Write, Any, Exception | None]] = []
        try:
            await self._begin()
            if not self._decide(batch):
                return
            await self._commit()
        except Exception as error:
            if not batch:
                batch = [(write, None, None) for write in self._queue]
                self._queue.clear()
            for write, _, _ in batch:
                _answer(write, None, explained(error))
            if is_corruption(error):
                raise
            if not is_busy(error) or log.db.in_transaction:
                log.roll_back(commit_failed=True)
            return
        self._expected = min(len(batch) + len(self._queue), BATCH_WRITES)
        log.failures.settled()
        self._pruned |= log.changes.pruned
        self._on_commit(log.changes)
        for outcome in batch:
            _answer(*outcome)

    async def _begin(self) -> None:
        # Litestream takes the write lock now and then. SQLite's own waiting would stall the loop.
        deadline_ms = self._log.world.steady_ms() + LOCK_TIMEOUT_MS
        while True:
            try:
                return self._log.begin()
            except sqlite3.OperationalError as error:
                if not is_busy(error) or self._log.world.steady_ms() > deadline_ms:
                    raise
            await asyncio.sleep(0.002)

    def _decide(self, batch: list[tuple[Write, Any, Exception | None]]) -> bool:
        """Run queued writes in the open transaction. False if it had to be abandoned."""
        log, db = self._log, self._log.db
        events = log.changes.events
        while self._queue and len(batch) < BATCH_WRITES and not _is_full(log.changes):
            write = self._queue.popleft()
            if write.answer.cancelled():
                continue
            before = (len(events), db.total_changes)
            try:
                batch.append((write, write.decide(), None))
            except RunAgain:
                self._queue.appendleft(write)
                return self._abandon(batch)
            except Exception as error:
                if is_storage_failure(error):
                    batch.append((write, None, None))
                    raise
                if before == (len(events), db.total_changes):
                    # An earlier write of this batch may be its cause, so it waits for the commit.
                    batch.append((write, None, error))
                    continue
                # It failed half-way. That is rare enough to undo by starting again without it,
                # which spares every other write the cost of a savepoint.
                _answer(write, None, error)
                return self._abandon(batch)
        try:
            self._settle()
        except RunAgain:
            return self._abandon(batch)
        log.seal()
        return True

    def _settle(self) -> None:
        """What one feature's `settle` logs may give another something to settle."""
        failures, events = self._log.failures, self._log.changes.events
        for _ in range(SETTLE_PASSES):
            settled = len(events)
            failures.settle()
            if settled == len(events):
                return
        failures.note("settle", RuntimeError(f"it keeps logging {type(events[-1][0]).__name__}"))

    def _abandon(self, batch: list[tuple[Write, Any, Exception | None]]) -> Literal[False]:
        """Undo the transaction, and put its writes back at the front of the queue."""
        self._queue.extendleft(earlier for earlier, _, _ in reversed(batch))
        batch.clear()
        self._log.roll_back()
        return False

    async def _commit(self) -> None:
        # A laptop's disk takes 5 to 20 ms to sync. Meanwhile the loop goes on serving reads, from
        # a second connection that sees only what is already durable.
        log, writer = self._log, self._log.db
        log.db = self._reader
        try:
            await log.world.commit(writer)
        finally:
            log.db = writer


def _is_full(changes: Changes) -> bool:
    return len(changes.events) >= BATCH_EVENTS or changes.appended_bytes >= BATCH_BYTES


def _answer(write: Write, result: Any, error: Exception | None) -> None:
    if write.answer.done():
        return
    if error:
        write.answer.set_exception(error)
    else:
        write.answer.set_result(result)
