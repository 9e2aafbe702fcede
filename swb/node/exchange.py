"""Runs the sync core over open channels, and stores what comes in."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from swb.log import losses, pruning
from swb.log.records import Header, Heads, Record, read_header
from swb.log.store import Changes
from swb.mesh import frames
from swb.mesh.pipes import Multiplexer, Pipe
from swb.mesh.sync import SILENCE_MS, Sync
from swb.protocol.errors import PeerFault, StorageFull, Unreachable
from swb.protocol.ids import host_of

if TYPE_CHECKING:
    from swb.node.node import Node

# A link stops reading at this much unstored input, and TCP then slows the sender.
MAX_UNSTORED_BYTES = 256 * 1024


class Channel(Protocol):
    """An authenticated, ordered pipe of frames. Its methods raise OSError once it has closed."""

    @property
    def bytes_received(self) -> int: ...
    async def send(self, frame: bytes) -> None: ...
    async def receive(self) -> bytes: ...


@dataclass
class _Connection:
    channel: Channel
    ended: "asyncio.Future[str]"
    has_output: asyncio.Event
    pipes: Multiplexer
    bytes_at_tick: int = 0

    def end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)


class Exchange:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._log = node.log
        self._connections: dict[str, _Connection] = {}
        self._members_revision = -1
        self._flush_due = False
        self._ran_ms = node.world.steady_ms()
        self.read: Callable[[Heads, int], tuple[str, int, list[Record]]] = node.log.read
        self.is_member: Callable[[str], bool] = node.members.is_member
        self.counts: Callable[[str, int], bool] = node.members.counts
        self.sync = Sync(node.host, node.log.heads, self)
        self.records_received = 0
        self.records_stored = 0

    def describe_floors(self) -> list[pruning.Floor]:
        return pruning.describe_floors(self._log)

    def floor(self, stream: str) -> int:
        return self._log.floors.get(stream, 0)

    def has_floor_past_head(self) -> bool:
        return any(seq > self._log.heads.get(s, 0) for s, seq in self._log.floors.items())

    def rewind(self, peer: str, host: str, heads: Heads) -> None:
        self.sync.rewind(peer, host, heads)
        self.flush()

    async def serve(self, peer: str, channel: Channel) -> str:
        """Exchange the log with a neighbour until the link ends. Gives the reason that it did."""
        self.close(peer, "a newer link replaced it")
        now_ms = self._close_links_if_slept()
        has_output = asyncio.Event()
        pipes = Multiplexer(has_output.set, is_lower=self._node.host < peer)
        connection = _Connection(channel, asyncio.Future(), has_output, pipes)
        self._connections[peer] = connection
        self.sync.connect(peer, now_ms)
        self.flush()
        try:
            async with asyncio.TaskGroup() as tasks:
                pumps = [
                    tasks.create_task(self._pump(pump, peer, connection))
                    for pump in (self._send_forever, self._receive_forever)
                ]
                reason = await connection.ended
                for task in pumps:
                    task.cancel()
            return reason
        finally:
            pipes.end(f"the link between {self._node.name} and {self._name(peer)} was lost")
            if self._connections.get(peer) is connection:
                del self._connections[peer]
                self.sync.disconnect(peer)
                self.flush()

    def close(self, peer: str, reason: str) -> None:
        if connection := self._connections.get(peer):
            connection.end(reason)

    def open_pipe(self, peer: str, target: str, hops: int) -> Pipe:
        if not (connection := self._connections.get(peer)):
            raise Unreachable(f"{self._node.name} has lost its link to {self._name(peer)}.")
        return connection.pipes.open(target, hops)

    def _name(self, host: str) -> str:
        return self._node.members.name(host)

    def signal(self, host: str, body: bytes) -> None:
        self.sync.route_signal(frames.Signal(self._node.host, host, 0, body))
        self.flush()

    def committed(self, changes: Changes) -> None:
        self.sync.committed(changes.records, pruned=changes.pruned, blanked=changes.blanked)
        if self._members_revision != self._node.members.revision:
            self._members_revision = self._node.members.revision
            self.sync.members_changed()
            for peer in self._node.members.removed:
                self.close(peer, "it was removed from the mesh")
                self._node.streams.close_all(peer)
        self.flush()

    def _close_links_if_slept(self) -> float:
        """Gives the time. Records that lay in a socket during a sleep would pass for fresh ones."""
        before_ms, self._ran_ms = self._ran_ms, self._log.world.steady_ms()
        if self._ran_ms - before_ms > SILENCE_MS:
            for connection in self._connections.values():
                connection.end("this host slept")
        return self._ran_ms

    def tick(self) -> None:
        now_ms = self._close_links_if_slept()
        for peer, connection in self._connections.items():
            # On a slow link one large frame can take longer than the silence that ends a link.
            if connection.channel.bytes_received != connection.bytes_at_tick:
                connection.bytes_at_tick = connection.channel.bytes_received
                self.sync.links[peer].heard_ms = now_ms
        for peer in self.sync.tick(now_ms):
            self.close(peer, f"it was silent for {SILENCE_MS // 1000} s")
        self.flush()

    def flush(self) -> None:
        """Wake the links that have something to send."""
        self._flush_due = False
        routes = self.sync.routes
        for peer in self.sync.take_ready():
            self._connections[peer].has_output.set()
        if self.sync.routes is not routes:
            self._node.wake("routes")

    async def _pump(self, pump: Callable[..., Any], peer: str, connection: _Connection) -> None:
        try:
            await pump(peer, connection)
        except Exception as error:
            self._fail(connection, error)

    def _fail(self, connection: _Connection, error: BaseException) -> None:
        if not isinstance(error, OSError | PeerFault | StorageFull):
            self._node.report(error)
        connection.end(str(error) or type(error).__name__)

    async def _send_forever(self, peer: str, connection: _Connection) -> None:
        while not connection.ended.done():
            now_ms = self._log.world.steady_ms()
            frame = self.sync.next_frame(peer, now_ms) or connection.pipes.next_frame(now_ms)
            if frame is None:
                connection.has_output.clear()
                await connection.has_output.wait()
                continue
            await connection.channel.send(frames.encode(frame))
            if isinstance(frame, frames.Records | frames.Data):
                # A fast network never makes `send` wait, and a long catch-up must not hog the loop.
                await asyncio.sleep(0)

    async def _receive_forever(self, peer: str, connection: _Connection) -> None:
        unstored_bytes = 0
        while True:
            data = await connection.channel.receive()
            now_ms = self._close_links_if_slept()
            if connection.ended.done():
                return
            frame = frames.decode(data)
            if isinstance(frame, frames.PipeFrame):
                self.sync.links[peer].heard_ms = now_ms
                if pipe := connection.pipes.receive(frame, now_ms):
                    assert isinstance(frame, frames.Open)
                    self._node.streams.accept(peer, frame, pipe)
                continue
            writes: list[Callable[[], None]] = []
            match self.sync.receive(peer, frame, now_ms, self._log.world.wall_ms()):
                case frames.Records(records):
                    self.records_received += len(records)
                    writes = [partial(self._accept, r, read_header(r.header)) for r in records]
                case frames.Floors(floors):
                    writes = [partial(pruning.adopt_floors, self._log, floors)]
                case frames.Signal() as signal:
                    self._node.requests.receive(signal.source, signal.body)
                case frames.Presence():
                    self._node.wake("presence")
            if not writes:
                self._flush_soon()
                continue
            stored = [self._node.write(write) for write in writes]
            for answer in stored:
                answer.add_done_callback(partial(self._check_stored, connection))
            unstored_bytes += len(data)
            if unstored_bytes > MAX_UNSTORED_BYTES:
                await asyncio.wait(stored[-1:])
                unstored_bytes = 0

    def _flush_soon(self) -> None:
        # Once for all the frames of one loop turn, because planning is the costly part.
        if not self._flush_due:
            self._flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def _check_stored(self, connection: _Connection, answer: "asyncio.Future[None]") -> None:
        if not answer.cancelled() and (error := answer.exception()):
            self._fail(connection, error)

    def _accept(self, record: Record, header: Header) -> None:
        members, host = self._node.members, host_of(header.stream)
        if self._log.missing and (header.stream, header.seq) in self._log.missing:
            if host in members.all:
                losses.refill(self._log, record, header, members.all[host].key)
            return
        if header.seq <= self._log.heads.get(header.stream, 0):
            return
        if header.stream == self._log.stream:
            raise PeerFault("it sent a record of this run's own stream")
        if members.counts(header.stream, header.seq) and self._log.accept(
            record, header, members.all[host].key
        ):
            self.records_stored += 1
        else:
            self.sync.refused(host)
