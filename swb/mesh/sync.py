"""The sync core: frames and time go in, frames come out. It does no I/O and reads no clock.

For each host whose records it wants, a host follows exactly one neighbour, so a record reaches it
about once however many links it has:

- the host itself, if they are linked, or else the next hop on the way to it;
- any neighbour that is ahead, if the host can't be reached or the usual source has stalled. This
  is how mail outlives its sender's host, and how a restored host gets its own records back.

Nothing is queued for a follower. A link asks `next_frame` whenever it has room, and the answer is
worked out then from what the follower lacks, so a slow peer costs no memory.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from swb.log.pruning import Floor
from swb.log.records import Header, Heads, Record
from swb.mesh import frames
from swb.mesh.frames import Frame, Route
from swb.protocol.ids import host_of

PING_EVERY_MS = 3000
# A sleeping laptop never closes its socket; only silence reveals it. Three pings and a margin.
SILENCE_MS = 10_000
# Presence and signals go this far. Records go any distance.
MAX_HOPS = 8
# Neighbours announce heads once a tick, so one tick of being behind is normal.
STALLED_TICKS = 3
# Small enough that the receiver folds a frame in a few milliseconds.
BATCH_BYTES = 64 * 1024
MAX_QUEUED_FRAMES = 4096


class LogView(Protocol):
    """What the core needs to know of the log and its members."""

    def read(self, after: Heads, max_bytes: int) -> tuple[str, int, list[Record]]: ...
    def describe_floors(self) -> list[Floor]: ...
    def floor(self, stream: str) -> int: ...
    def has_floor_past_head(self) -> bool: ...
    def is_member(self, host: str) -> bool: ...
    def counts(self, stream: str, seq: int) -> bool: ...


@dataclass
class LinkState:
    """What we have measured of a neighbour, and what it has told us."""

    heard_ms: float
    round_trip_ms: float | None = None
    clock_skew_ms: float | None = None
    heads: Heads = field(default_factory=dict)
    routes: dict[str, Route] = field(default_factory=dict)


@dataclass
class Link(LinkState):
    pinged_ms: float = -PING_EVERY_MS
    ahead: Heads = field(default_factory=dict)  # Those of its heads that may be past ours.
    following: dict[str, Heads] = field(default_factory=dict)  # By host: how far we have sent.
    # Waiting to be sent. Dicts serve as ordered sets, so that a simulation is repeatable.
    replies: deque[Frame] = field(default_factory=lambda: deque(maxlen=MAX_QUEUED_FRAMES))
    requests: dict[str, bool] = field(default_factory=dict)  # By host: follow, or unfollow.
    heads_due: Heads = field(default_factory=dict)
    routes_due: bool = True
    floors_due: bool = True
    presence_due: dict[str, None] = field(default_factory=dict)
    streams_due: dict[str, None] = field(default_factory=dict)


class Sync:
    def __init__(self, me: str, heads: Heads, log: LogView) -> None:
        self.me = me
        self.heads = dict(heads)  # Committed records only: nothing else may leave this host.
        self.links: dict[str, Link] = {}
        self.routes: dict[str, Route] = {}
        self.presence: dict[str, bytes] = {}
        self._log = log
        self._longest_hops: dict[str, int] = {}
        self._sources: dict[str, str] = {}
        self._refused: set[str] = set()
        self._stalled_ticks: dict[str, int] = {}
        self._moved: Heads = {}
        self._latest: dict[tuple[str, int], Record] = {}
        self._plan_due = False
        self._ready: dict[str, None] = {}

    # What happens on this host

    def connect(self, peer: str, now_ms: float) -> None:
        self.disconnect(peer)
        self.links[peer] = Link(heard_ms=now_ms, heads_due=dict(self.heads))
        self._ready[peer] = None

    def disconnect(self, peer: str) -> None:
        self.links.pop(peer, None)
        self._sources = {host: via for host, via in self._sources.items() if via != peer}
        self._plan_due = True

    def members_changed(self) -> None:
        self._plan_due = True

    def committed(
        self, records: list[tuple[Header, Record]], *, pruned: bool, blanked: bool = False
    ) -> None:
        self._latest = {}
        for header, record in records:
            stream, host = header.stream, host_of(header.stream)
            self.heads[stream] = self._moved[stream] = header.seq
            self._stalled_ticks.pop(host, None)
            if header.seq > self._log.floor(stream) and not blanked:
                self._latest[stream, header.seq] = record
            for peer, link in self.links.items():
                if host in link.following:
                    link.streams_due[stream] = self._ready[peer] = None
        if pruned:
            for link in self.links.values():
                link.floors_due = True

    def refused(self, host: str) -> None:
        """A record came too early to store. Ask again at the next tick, from our real heads."""
        self._refused.add(host)

    def rewind(self, peer: str, host: str, heads: Heads) -> None:
        """Have a neighbour send a host's records from earlier heads. With none, end that."""
        if link := self.links.get(peer):
            link.requests.pop(host, None)
            if heads:
                held = {s: seq for s, seq in (self.heads | heads).items() if host_of(s) == host}
                self._reply(peer, frames.Follow(host, held))
            else:
                link.requests[host] = self._sources.get(host) == peer
                self._ready[peer] = None

    def set_presence(self, host: str, state: bytes) -> None:
        if self.presence.get(host) != state:
            self.presence[host] = state
            for peer, link in self.links.items():
                if host in link.following:
                    link.presence_due[host] = self._ready[peer] = None

    def route_signal(self, signal: frames.Signal) -> bool:
        route = self.routes.get(signal.target)
        if route is None or route.via not in self.links or signal.hops >= MAX_HOPS:
            return False
        onward = frames.Signal(signal.source, signal.target, signal.hops + 1, signal.body)
        self._reply(route.via, onward)
        return True

    def tick(self, now_ms: float) -> list[str]:
        """Call about once a second. Gives the neighbours that have fallen silent."""
        for peer, link in self.links.items():
            if self._moved:
                link.heads_due |= self._moved
                self._ready[peer] = None
            if now_ms - link.pinged_ms >= PING_EVERY_MS:
                self._ready[peer] = None
        self._moved = {}
        longest_hops = {host: min(route.hops + 1, MAX_HOPS) for host, route in self.routes.items()}
        self._plan_due |= longest_hops != self._longest_hops
        self._longest_hops = longest_hops
        for host in sorted(self._refused):
            self._choose(host, None)
        self._refused.clear()
        self._stalled_ticks = {
            host: self._stalled_ticks.get(host, 0) + 1 for host in self._neighbours_ahead()
        }
        self._choose_sources()
        return [peer for peer, link in self.links.items() if now_ms - link.heard_ms > SILENCE_MS]

    # Frames in

    def receive(self, peer: str, frame: Frame, now_ms: float, wall_ms: int) -> Frame | None:
        """Gives the frame back if the caller has to store it or act on it."""
        link = self.links[peer]
        link.heard_ms = now_ms
        match frame:
            case frames.Records() | frames.Floors():
                return frame
            case frames.Have():
                link.heads |= frame.heads
                link.ahead |= frame.heads
                self._plan_due |= any(host_of(s) not in self._sources for s in frame.heads)
            case frames.Routes():
                link.routes = frame.routes
                self._plan_due = True
            case frames.Follow():
                self._latest = {}  # They have aged, and only the store knows by how much.
                link.following[frame.host] = frame.heads
                link.streams_due |= {s: None for s in self.heads if host_of(s) == frame.host}
                if frame.host in self.presence:
                    link.presence_due[frame.host] = None
                self._ready[peer] = None
            case frames.Unfollow():
                link.following.pop(frame.host, None)
            case frames.Presence() if frame.host != self.me:
                if self._sources.get(frame.host) == peer:
                    self.set_presence(frame.host, frame.state)
                    return frame
            case frames.Signal() if frame.target == self.me:
                return frame if self._log.is_member(frame.source) else None
            case frames.Signal():
                self.route_signal(frame)
            case frames.Ping():
                self._reply(peer, frames.Pong(frame.sent_ms, wall_ms))
            case frames.Pong() if 0 <= frame.sent_ms <= now_ms:
                link.round_trip_ms = now_ms - frame.sent_ms
                link.clock_skew_ms = frame.wall_ms + link.round_trip_ms / 2 - wall_ms
        return None

    # Frames out

    def take_ready(self) -> list[str]:
        """The neighbours for which `next_frame` may have something new."""
        if self._plan_due:
            self._plan_due = False
            self._choose_routes()
            self._choose_sources()
        ready, self._ready = self._ready, {}
        return [peer for peer in ready if peer in self.links]

    def next_frame(self, peer: str, now_ms: float) -> Frame | None:
        link = self.links[peer]
        if link.replies:
            return link.replies.popleft()
        if now_ms - link.pinged_ms >= PING_EVERY_MS:
            link.pinged_ms = now_ms
            return frames.Ping(now_ms)
        if link.heads_due:
            heads, link.heads_due = link.heads_due, {}
            return frames.Have(heads)
        if link.routes_due:
            link.routes_due = False
            return frames.Routes(self.routes)
        if link.requests:
            host, follow = link.requests.popitem()
            held = {stream: seq for stream, seq in self.heads.items() if host_of(stream) == host}
            return frames.Follow(host, held) if follow else frames.Unfollow(host)
        if link.presence_due:
            host, _ = link.presence_due.popitem()
            return frames.Presence(host, self.presence[host])
        return self._next_records(link) if link.streams_due else None

    def _next_records(self, link: Link) -> Frame | None:
        behind: Heads = {}
        for stream in link.streams_due:
            sent = link.following.get(host_of(stream))
            if sent is not None and sent.get(stream, 0) < self.heads[stream]:
                behind[stream] = sent.get(stream, 0)
        link.streams_due = dict.fromkeys(behind)
        if not behind:
            return None
        if link.floors_due and self._needs_floors(behind):
            link.floors_due = False
            return frames.Floors(self._log.describe_floors())
        stream, seq = next(iter(behind.items()))
        # A follower that keeps up is served from memory.
        if len(behind) == 1 and (record := self._latest.get((stream, seq + 1))):
            seq, records = seq + 1, [record]
        else:
            stream, seq, records = self._log.read(behind, BATCH_BYTES)
        link.following[host_of(stream)][stream] = seq
        return frames.Records(records)

    def _needs_floors(self, behind: Heads) -> bool:
        # A stream's first record waits for its host's earlier streams, whose ends may be lost.
        return any(seq < self._log.floor(s) for s, seq in behind.items()) or (
            0 in behind.values() and self._log.has_floor_past_head()
        )

    def _reply(self, peer: str, frame: Frame) -> None:
        self.links[peer].replies.append(frame)
        self._ready[peer] = None

    # Planning

    def _choose_routes(self) -> None:
        routes = {peer: Route(peer, 1) for peer in self.links}
        for peer, link in self.links.items():
            for host, onward in link.routes.items():
                # When a host goes, its neighbours offer each other ever longer routes to it.
                # Letting a route grow by only one hop a tick stops that after two exchanges.
                best = routes.get(host)
                longest = best.hops - 1 if best else self._longest_hops.get(host, MAX_HOPS)
                if onward.hops < longest and self.me not in (host, onward.via):
                    routes[host] = Route(peer, onward.hops + 1)
        routes = {host: route for host, route in routes.items() if self._log.is_member(host)}
        if routes != self.routes:
            self.routes = routes
            for peer, link in self.links.items():
                link.routes_due = True
                self._ready[peer] = None

    def _neighbours_ahead(self) -> dict[str, list[str]]:
        """By host, the neighbours that hold records of it which we lack and would accept."""
        offers: dict[str, list[str]] = {}
        for peer, link in self.links.items():
            link.ahead = {s: seq for s, seq in link.ahead.items() if seq > self.heads.get(s, 0)}
            for stream in link.ahead:
                if self._log.counts(stream, self.heads.get(stream, 0) + 1):
                    offers.setdefault(host_of(stream), []).append(peer)
        return offers

    def _choose_sources(self) -> None:
        offers = self._neighbours_ahead()
        for host in {**self._sources, **self.routes, **offers}:
            usual = route.via if (route := self.routes.get(host)) else None
            current, ahead = self._sources.get(host), offers.get(host, [])
            if self._stalled_ticks.get(host, 0) >= STALLED_TICKS and ahead:
                self._stalled_ticks[host] = 0
                others = [peer for peer in ahead if peer != current]
                self._choose(host, others[0] if others else current)
            elif usual and usual in ahead:
                self._choose(host, usual)
            elif current not in ahead:
                self._choose(host, usual or next(iter(ahead), None))

    def _choose(self, host: str, source: str | None) -> None:
        current = self._sources.pop(host, None)
        if source in self.links and source is not None:
            self._sources[host] = source
        if current != source:
            for peer, follow in ((current, False), (source, True)):
                if peer in self.links and peer is not None:
                    self.links[peer].requests[host] = follow
                    self._ready[peer] = None
