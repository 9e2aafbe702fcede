"""One host: its log, its links' exchange and its features. agentd and the simulator both run it."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw, json

from swb.log import pruning
from swb.log.checkpoints import Checkpoints
from swb.log.database import is_corruption, is_storage_failure
from swb.log.keys import HostKey
from swb.log.projection import Event, Origin, Projections, marked
from swb.log.records import Heads
from swb.log.store import Changes, Log
from swb.log.world import World
from swb.mesh import frames
from swb.mesh.members import Members
from swb.mesh.sync import LinkState
from swb.node.barrier import PeerBarrier
from swb.node.exchange import Exchange
from swb.node.feature import Feature
from swb.node.operations import Answer, Operation, Request
from swb.node.refill import Refill
from swb.node.requests import Requests
from swb.node.secret_check import Handler, SecretCheck
from swb.node.streams import Streams
from swb.node.writer import Writer
from swb.protocol.errors import DaemonFailed, StorageFull, SwbError
from swb.protocol.limits import HOUR_MS
from swb.settings import Settings

T = TypeVar("T")
F = TypeVar("F", bound=Feature)

TICK_S = 1.0
# Ticks that are further apart than this mean that the host slept, or that agentd was frozen.
LONGEST_PAUSE_MS = 5000
PRUNE_EVERY_MS = HOUR_MS
WAL_RETRY_S = 2


class Node:
    def __init__(
        self,
        settings: Settings,
        key: HostKey,
        db: sqlite3.Connection,
        reader: sqlite3.Connection,
        world: World,
        features: Sequence[type[Feature]],
    ) -> None:
        self.settings = settings
        self.world = world
        self.host = key.host
        self.name = settings.host
        self.log = Log(db, key, world)
        self.members = Members(self.log)
        self.exchange = Exchange(self)
        self.refill = Refill(self)
        # Called after each commit, on the way to answering it. They must be quick.
        self.on_commit: list[Callable[[Changes], None]] = []
        self._writer = Writer(self.log, reader, self._committed)
        self._awake_ms, self._looked_ms = 0.0, world.steady_ms()
        self._waiters: dict[Hashable, list[asyncio.Future[None]]] = {}
        self._changed: dict[Hashable, None] = {}
        self._tasks: dict[asyncio.Task[Any], None] = {}
        self._presence: dict[str, Raw] = {}
        self._decoded_presence: dict[tuple[str, str], tuple[bytes, Any]] = {}

        self._features: dict[type[Feature], Feature] = {}
        for kind in features:
            self._features[kind] = kind(self)
        built = self.features = list(self._features.values())
        self.secret_check = SecretCheck(world)
        self.operations: dict[str, tuple[Operation, Handler]] = {
            op.name: (op, self.secret_check.before(op, each, method))
            for each in built
            for method, op in marked(each, "operation")
        }
        self.barrier = PeerBarrier(self)
        self.requests = Requests(self, [self.barrier, *built])
        self.streams = Streams(self, built)
        self.log.open(Projections([self.members, *built]))

    def feature(self, kind: type[F]) -> F:
        found = self._features[kind]
        assert isinstance(found, kind)
        return found

    async def call(self, name: str, request: Request) -> Answer:
        return await self.operations[name][1](request)

    def awake_ms(self) -> float:
        """The clock for measuring someone's silence. It stops while this host sleeps."""
        before_ms, self._looked_ms = self._looked_ms, self.world.steady_ms()
        self._awake_ms += min(self._looked_ms - before_ms, LONGEST_PAUSE_MS)
        return self._awake_ms

    # Lifetime

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as self._group:
            self._corruption: asyncio.Future[None] = asyncio.Future()
            self.spawn(asyncio.wait_for(self._corruption, None), vital=True)
            self.spawn(self._writer.run(), vital=True)
            try:
                for feature in self.features:
                    await self._start(feature)
                self.spawn(self._tick_forever(), vital=True)
                yield
            finally:
                for task in self._tasks:
                    task.cancel()

    async def _start(self, feature: Feature) -> None:
        try:
            await feature.start()
        except (SwbError, OSError):
            raise  # Such as a port that is taken, which the operator can mend.
        except Exception as error:
            self.log.failures.note(f"{type(feature).__name__}.start", error)

    def spawn(self, work: Coroutine[Any, Any, Any], *, vital: bool = False) -> "asyncio.Task[Any]":
        """Run `work` until the host stops. Its failure is reported, or if vital stops the host."""
        running = work if vital else self._reporting(work)
        try:
            task = self._group.create_task(running)
        except RuntimeError:  # The host is stopping, and its listeners close a moment later.
            running.close()
            work.close()
            raise DaemonFailed("agentd is stopping. Try again in a moment.") from None
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.
        return task

    async def _reporting(self, work: Coroutine[Any, Any, Any]) -> None:
        try:
            await work
        except Exception as error:
            self.report(error)

    def report(self, error: BaseException) -> None:
        """Note a failure that has no caller to tell. A corrupt database stops the host."""
        if is_corruption(error):
            if not self._corruption.done():
                self._corruption.set_exception(error)
        # A full disk is reported to each caller instead, and background work retries.
        elif not isinstance(error, StorageFull):
            self.world.report(error)

    def report_bug(self, name: str, error: Exception) -> None:
        """The same, for work that is done again and again. `swb doctor` shows it under `name`."""
        if is_storage_failure(error) or isinstance(error, StorageFull | DaemonFailed):
            self.report(error)
        else:
            self.log.failures.note(name, error)

    async def _tick_forever(self) -> None:
        prune_at_ms = self.world.steady_ms()
        parts: list[Refill | Feature] = [self.refill, *self.features]
        ticks = [(f"{type(part).__name__}.tick", part.tick) for part in parts]
        while True:
            await asyncio.sleep(TICK_S)
            self.awake_ms()
            self.exchange.tick()
            for name, tick in ticks:
                try:
                    await tick()
                except Exception as error:
                    self.report_bug(name, error)
                else:
                    self.log.failures.clear(name)
            if self.log.failures.is_settle_owed:
                self.write_soon(lambda: None)
            if self.world.steady_ms() >= prune_at_ms:
                prune_at_ms = self.world.steady_ms() + PRUNE_EVERY_MS
                self.spawn(self.prune())

    async def prune(self) -> None:
        after_id: int | None = 0
        while after_id is not None:
            after_id = await self.write(partial(pruning.prune_slice, self.log, after_id))
        self._writer.shrink_soon()

    async def empty_wal(self) -> None:
        """Wait until the WAL holds nothing that was written before now."""
        salt = await self._writer.between_commits(Checkpoints.wal_salt)
        while True:
            if await self._writer.between_commits(lambda wal: wal.drop_frames(salt)):
                return
            await asyncio.sleep(WAL_RETRY_S)

    # Writing

    def write(self, decide: Callable[[], T]) -> "asyncio.Future[T]":
        """Run `decide` in a transaction, where it may read and `emit`. Answers once it's durable.

        It is all or nothing. `decide` may run twice, if another write in its batch fails half-way.
        """
        return self._writer.write(decide)

    def write_soon(self, decide: Callable[[], T]) -> "asyncio.Future[T]":
        """A write that nobody needs to wait for."""
        answer = self.write(decide)
        answer.add_done_callback(self._report_failure)
        return answer

    def _report_failure(self, answer: "asyncio.Future[Any]") -> None:
        if not answer.cancelled() and (error := answer.exception()):
            self.report(error)

    def emit(self, event: Event) -> Origin:
        return self.log.append(event)

    def _committed(self, changes: Changes) -> None:
        self.exchange.committed(changes)
        changed, self._changed = self._changed, {}
        for key in changed:
            self.wake(key)
        if changes.records:
            self.wake("log")
        for listener in self.on_commit:
            try:
                listener(changes)
            except Exception as error:
                self.report_bug("a listener to commits", error)

    # Waiting. The node itself wakes the keys "log", "routes" and "presence".

    def changed(self, key: Hashable) -> None:
        """From a fold: wake those who wait for `key`, once this transaction is committed."""
        self._changed[key] = None

    def wake(self, key: Hashable) -> None:
        for waiter in self._waiters.pop(key, ()):
            if not waiter.done():
                waiter.set_result(None)

    async def wait_for(
        self, keys: Sequence[Hashable], check: Callable[[], T], timeout_s: float | None
    ) -> T:
        """Call `check` now and whenever a key wakes, until it gives a true value or time is up."""
        found = check()
        if found or timeout_s == 0:
            return found
        try:
            async with asyncio.timeout(timeout_s):
                while not found:
                    await self.wait_woken(keys)
                    found = check()
        except TimeoutError:
            return check()
        return found

    async def wait_woken(self, keys: Sequence[Hashable]) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        for key in keys:
            self._waiters.setdefault(key, []).append(waiter)
        try:
            await waiter
        finally:
            for key in keys:
                if waiter in (waiters := self._waiters.get(key, [])):
                    waiters.remove(waiter)
                    if not waiters:
                        del self._waiters[key]

    # Other hosts

    @property
    def heads(self) -> Heads:
        """How far each stream is committed here."""
        return self.exchange.sync.heads

    @property
    def routes(self) -> dict[str, frames.Route]:
        """The route to each host that is in reach. A change replaces the mapping."""
        return self.exchange.sync.routes

    @property
    def links(self) -> Mapping[str, LinkState]:
        return self.exchange.sync.links

    @property
    def presences(self) -> dict[str, bytes]:
        """By host, all that it last announced."""
        return self.exchange.sync.presence

    def reaches(self, host: str) -> bool:
        return host == self.host or host in self.routes

    def announce(self, name: str, state: object) -> None:
        """Set one part of this host's presence, which reaches the others without being logged."""
        self._presence[name] = Raw(json.encode(state))
        self.exchange.sync.set_presence(self.host, json.encode(self._presence))
        self.exchange.flush()
        self.wake("presence")

    def presence(self, host: str, name: str, kind: type[T]) -> T | None:
        """What a host last announced under `name`, even if it has since gone out of reach."""
        state = self.presences.get(host)
        if state is None:
            return None
        decoded_from, part = self._decoded_presence.get((host, name), (None, None))
        if decoded_from is not state:
            try:
                part = json.decode(json.decode(state, type=dict[str, Raw])[name], type=kind)
            except (KeyError, ValueError, RecursionError):
                part = None  # Another version may announce other things.
            self._decoded_presence[host, name] = (state, part)
        return part
