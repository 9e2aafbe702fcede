"""Keeps a link open to every member: listens, dials with backoff, and drops duplicate links."""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from swb.log.keys import HostKey, base32, host_id
from swb.log.world import World
from swb.mesh import addresses, handshake, local_network
from swb.mesh.discovery import Finder
from swb.mesh.handshake import Hello, Invite, Refused, TlsChannel, Welcome
from swb.mesh.members import Member
from swb.mesh.sync import PING_EVERY_MS
from swb.protocol.errors import DaemonFailed, InvalidArgument, PeerFault, StorageFull
from swb.protocol.text import one_line
from swb.settings import Settings, join_address

DEFAULT_PORT = 7781
FIRST_RETRY_S = 0.05
# A host is dialed every second for a while after its link closed or our log grew, so that mail
# flows as soon as the network is back. After that it is dialed seldom: when it returns it dials us.
FAST_RETRY_S, FAST_FOR_MS, SLOW_RETRY_S = 1.0, 10 * 60_000, 15.0
# A link that misses a ping is dialed afresh while it stays open. After a short cut, TCP's backoff
# would leave the old connection idle for longer than the cut lasted.
QUIET_MS = PING_EVERY_MS + 900
# Each address gets this head start over the next.
STAGGER_S = 0.2
# Two links that open this close together were dialed from both ends at once.
SIMULTANEOUS_MS = 2000
# Connections that have yet to prove a key. Each costs a TLS buffer. Past this number the oldest is
# dropped, so that idle ones can't lock members out.
MAX_UNAUTHENTICATED = 48

# A peer's address may not even parse, or be a name that DNS can't encode.
LINK_ERRORS = (OSError, PeerFault, Refused, InvalidArgument, StorageFull, UnicodeError)


class Host(Protocol):
    """What the links need of the host that they serve."""

    def hello(self, run: str) -> Hello: ...
    async def admit(self, hello: Hello, run: str) -> Welcome: ...
    async def exchange(self, peer: str, channel: TlsChannel) -> str: ...
    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]": ...
    def refused_as_removed(self, peer: str) -> None: ...


@dataclass
class Neighbour:
    """The state of our link to one member, and of our attempts to dial it."""

    since_ms: float  # When the link last opened or closed.
    channel: TlsChannel | None = None
    dialer: str = ""  # The host that dialed the open link.
    bytes_received: int = 0  # The channel's count at the last tick.
    heard_ms: float = 0  # When that count last rose.
    address: str | None = None  # The last one at which it answered.
    tried: Sequence[str] = ()
    problem: str | None = None
    refused: bool = False  # It answered the last dial, and one end would not link.
    runs: list[str] = field(default_factory=list)  # The ids of its daemon's latest starts.
    cloned: bool = False
    link_wanted: asyncio.Event = field(default_factory=asyncio.Event)
    retry_now: asyncio.Event = field(default_factory=asyncio.Event)
    connecting: asyncio.Timeout | None = None  # Expiring it abandons the attempt under way.
    dialing: "asyncio.Task[None] | None" = None

    def redial(self) -> None:
        """Dial now, without waiting for old addresses to time out."""
        self.retry_now.set()
        if self.connecting and not self.connecting.expired():
            self.connecting.reschedule(0)


class Links:
    def __init__(self, host: Host, key: HostKey, settings: Settings, world: World) -> None:
        self._host = host
        self._key = key
        self._settings = settings
        self._world = world
        self._run = base32(world.random_bytes(10))
        self._members: dict[str, Member] = {}
        self._unauthenticated: dict[asyncio.Task[Any], None] = {}
        self._active_ms = world.steady_ms()  # When our log or our addresses last changed.
        self._in_use = False  # A host that has neither invited nor joined leaves the network alone.
        self.finder = Finder(settings, key.public, self._try_new_addresses)
        self.neighbours: dict[str, Neighbour] = {}
        self.port: int | None = None
        self.port_problem: str | None = None
        self.lan_is_denied = False  # As of the last dial that failed.

    def problem(self) -> str | None:
        """What keeps this host from linking, and the remedy."""
        return self.port_problem or (local_network.DENIED if self.lan_is_denied else None)

    def listen(self) -> None:
        """Open the mesh port. Its address may not exist yet, so `tick` retries after a failure."""
        configured, saved = self._settings.mesh_listen, self._settings.state_dir / "mesh.port"
        if not self._in_use:
            self._in_use = True
            self.finder.addresses_changed()
            self._host.spawn(self.finder.watch_tailnet())
        if self.port is not None or configured == "off":
            return
        try:
            listener = addresses.listen("SWB_MESH_LISTEN", configured, f":{DEFAULT_PORT}", saved)
        except DaemonFailed as error:
            self.port_problem = str(error)
            return
        self.port, self.port_problem = listener.getsockname()[1], None
        self._host.spawn(self._accept_forever(listener))
        self._host.spawn(self.finder.watch_lan(listener.getsockname()[1]))

    def addresses(self) -> list[str]:
        return self.finder.advertised(self.port) if self.port else []

    def address_of(self, member: Member) -> str | None:
        """Where a member is, as best we know."""
        neighbour = self._neighbour(member.id)
        known = self.finder.hints(member.key, member.profile)
        if neighbour.channel and neighbour.dialer == member.id:
            source = join_address(neighbour.channel.peer_host or "", 0).removesuffix("0")
            known.sort(key=lambda address: not address.startswith(source))
        elif neighbour.address:
            return neighbour.address
        return next(iter(known), None)

    def keep_linked(self, members: Sequence[Member]) -> None:
        """Dial these members, and no others."""
        self._members = {member.id: member for member in members}
        for member in members:
            neighbour = self._neighbour(member.id)
            if neighbour.dialing is None or neighbour.dialing.done():
                neighbour.dialing = self._host.spawn(self._dial_forever(member.id, neighbour))
        self._try_new_addresses()

    def dial_sooner(self) -> None:
        """Our log has grown, so go back to dialing absent members every second."""
        before_ms, self._active_ms = self._active_ms, self._world.steady_ms()
        if self._active_ms - before_ms > FAST_FOR_MS:
            for neighbour in self.neighbours.values():
                neighbour.retry_now.set()

    def tick(self) -> None:
        """Call about once a second."""
        if self.port_problem:
            self.listen()
        moved = self._in_use and self.finder.addresses_changed()
        now_ms = self._world.steady_ms()
        if moved:
            self._active_ms = now_ms
        for neighbour in self.neighbours.values():
            if moved:
                neighbour.redial()
            if not (channel := neighbour.channel):
                continue
            if channel.bytes_received != neighbour.bytes_received:
                neighbour.bytes_received, neighbour.heard_ms = channel.bytes_received, now_ms
                neighbour.link_wanted.clear()
            lost_address = moved and channel.local_host not in (None, *self.finder.local)
            if lost_address or now_ms - neighbour.heard_ms > QUIET_MS:
                neighbour.link_wanted.set()

    async def introduce(self, invite: Invite, hello: Hello) -> Welcome:
        """Present an invite to the host that made it."""
        candidates = self.finder.hints(invite.key, invite.profile)
        channel, address = await self._connect(invite.key, candidates)
        try:
            welcome = await handshake.greet(channel, self._key, invite.key, hello)
        finally:
            channel.close()
        self._neighbour(host_id(invite.key)).address = address
        return welcome

    def _neighbour(self, host: str) -> Neighbour:
        if host not in self.neighbours:
            self.neighbours[host] = Neighbour(since_ms=self._world.steady_ms())
            self.neighbours[host].link_wanted.set()
        return self.neighbours[host]

    # Dialing

    def _try_new_addresses(self) -> None:
        for member in self._members.values():
            neighbour = self._neighbour(member.id)
            if not set(self._candidates(member)) <= set(neighbour.tried):
                neighbour.redial()

    def _candidates(self, member: Member) -> list[str]:
        hints = self.finder.hints(member.key, member.profile)
        # Leave out our own addresses: a container bridge has the same one on every machine.
        mine = self.addresses()
        known = dict.fromkeys([self._neighbour(member.id).address, *hints])
        return [address for address in known if address and address not in mine]

    async def _dial_forever(self, host: str, neighbour: Neighbour) -> None:
        clock, retry_s = self._world.steady_ms, FIRST_RETRY_S
        while True:
            idle_from_ms = clock()
            await neighbour.link_wanted.wait()
            if not (member := self._members.get(host)):
                return
            started_ms, refused = clock(), False
            if started_ms - idle_from_ms > 2 * SIMULTANEOUS_MS:
                retry_s = FIRST_RETRY_S
                self.finder.refresh_soon()
            neighbour.retry_now.clear()
            try:
                await self._dial(member, neighbour)
            except LINK_ERRORS as error:
                refused = isinstance(error, Refused)
                if isinstance(error, handshake.RefusedAsRemoved):
                    self._host.refused_as_removed(host)
                if not (neighbour.channel or neighbour.retry_now.is_set()):
                    neighbour.problem, neighbour.refused = explain(error), refused
            fast = not refused and clock() - max(neighbour.since_ms, self._active_ms) < FAST_FOR_MS
            retry_s = min(retry_s * 2, FAST_RETRY_S if fast else SLOW_RETRY_S)
            jitter = 0.5 + self._world.random_bytes(1)[0] / 512
            with suppress(TimeoutError):
                async with asyncio.timeout(retry_s * jitter - (clock() - started_ms) / 1000):
                    await neighbour.retry_now.wait()

    async def _dial(self, member: Member, neighbour: Neighbour) -> None:
        neighbour.tried = self._candidates(member)
        try:
            async with asyncio.timeout(None) as neighbour.connecting:
                probes = self.finder.probes(member)
                channel, address = await self._connect(member.key, neighbour.tried, probes)
        finally:
            neighbour.connecting = None
        neighbour.address = address
        if not neighbour.link_wanted.is_set():
            channel.close()
            return
        try:
            hello = self._host.hello(self._run)
            welcome = await handshake.greet(channel, self._key, member.key, hello)
            self._detect_clone(neighbour, welcome.run, member.profile.name)
        except BaseException:
            channel.close()
            raise
        self._adopt(member.id, channel, dialer=self._key.host)

    async def _connect(
        self, key: bytes, candidates: Sequence[str], probes: Sequence[str] = ()
    ) -> tuple[TlsChannel, str]:
        """Race the addresses, and give the first at which the host with this key answers."""
        problems: dict[str, str] = {}
        unroutable: list[str] = []
        opened: list[tuple[TlsChannel, str]] = []

        async def attempt(address: str, delay_s: float) -> None:
            await asyncio.sleep(delay_s)
            try:
                channel = await handshake.connect(address, key, self.finder.open_socket)
                opened.append((channel, address))
            except LINK_ERRORS as error:
                problems[address] = explain(error)
                if isinstance(error, OSError) and error.errno == errno.EHOSTUNREACH:
                    unroutable.append(address)

        try:
            async with asyncio.TaskGroup() as group:
                attempts = pending = {
                    group.create_task(attempt(address, min(place, 5) * STAGGER_S))
                    for place, address in enumerate(dict.fromkeys([*candidates, *probes]))
                }
                while pending and not opened:
                    _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in attempts:
                    task.cancel()
            if opened:
                return opened.pop(0)
        finally:
            for channel, _address in opened:
                channel.close()
        self.lan_is_denied = bool(unroutable or self.lan_is_denied) and local_network.is_denied()
        if self.lan_is_denied:
            problems |= dict.fromkeys(unroutable, "macOS denies this host the local network")
        reasons = "; ".join(f"{address}: {problems[address]}" for address in candidates)
        raise ConnectionError(reasons or "it has no address that can be dialed from here")

    # Listening

    async def _accept_forever(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with listener:
            context = handshake.server_context(self._key, self._settings.state_dir)
            while True:
                try:
                    connection, (source, *_) = await loop.sock_accept(listener)
                except OSError:  # Out of descriptors, or the dialer gave up first.
                    await asyncio.sleep(0.1)
                    continue
                if addresses.is_public(source) and not self._settings.mesh_allow_public:
                    connection.close()
                else:
                    self._drop_oldest_unauthenticated()
                    task = self._host.spawn(self._answer(connection, context))
                    self._unauthenticated[task] = None
                    task.add_done_callback(lambda done: self._unauthenticated.pop(done, None))
                await asyncio.sleep(0)

    def _drop_oldest_unauthenticated(self) -> None:
        if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            oldest = next(iter(self._unauthenticated))
            del self._unauthenticated[oldest]
            oldest.cancel()

    async def _answer(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        with suppress(*LINK_ERRORS):
            channel, adopted = await handshake.accept(connection, context), False
            try:
                nonce = self._world.random_bytes(32)
                hello = await handshake.challenge(channel, self._key, nonce, self._admit)
                if adopted := hello.secret is None:
                    self._adopt(host_id(hello.key), channel, dialer=host_id(hello.key))
            finally:
                if not adopted:  # An answer to a join, or a refusal, needs time to leave.
                    asyncio.get_running_loop().call_later(1, channel.close)

    async def _admit(self, hello: Hello) -> Welcome:
        welcome = await self._host.admit(hello, self._run)
        if hello.secret is None:
            self._detect_clone(self._neighbour(host_id(hello.key)), hello.run, hello.profile.name)
        return welcome

    # Both directions

    def _detect_clone(self, neighbour: Neighbour, run: str, name: str) -> None:
        """Every start of a daemon has a new run id. If an earlier id returns, two share a key.

        The first time is only noted. After that, the second daemon is refused while one is linked.
        """
        if run not in neighbour.runs:
            neighbour.runs = [*neighbour.runs[-7:], run]
        elif run != neighbour.runs[-1] and not neighbour.cloned:
            neighbour.cloned = True
            neighbour.runs = [*(other for other in neighbour.runs if other != run), run]
        elif run != neighbour.runs[-1] and neighbour.channel:
            raise Refused(cloned(name))

    def _adopt(self, host: str, channel: TlsChannel, *, dialer: str) -> None:
        neighbour, now_ms = self._neighbour(host), self._world.steady_ms()
        is_recent = now_ms - neighbour.since_ms < SIMULTANEOUS_MS
        if is_recent and not neighbour.link_wanted.is_set() and neighbour.dialer < dialer:
            channel.close()  # Both ends keep the link that the lower id dialed.
            return
        neighbour.channel, neighbour.dialer, neighbour.since_ms = channel, dialer, now_ms
        neighbour.bytes_received, neighbour.heard_ms = channel.bytes_received, now_ms
        neighbour.problem, neighbour.refused = None, False
        neighbour.link_wanted.clear()
        self.lan_is_denied = self.lan_is_denied and local_network.is_denied()
        self._host.spawn(self._serve(host, neighbour, channel))

    async def _serve(self, host: str, neighbour: Neighbour, channel: TlsChannel) -> None:
        reason = None
        try:
            reason = await self._host.exchange(host, channel)
        finally:
            channel.close()
            if neighbour.channel is channel:
                neighbour.channel, neighbour.since_ms = None, self._world.steady_ms()
                neighbour.problem = reason
                neighbour.link_wanted.set()


def cloned(name: str) -> str:
    return (
        f"two running hosts share the key of {name}, as after copying a VM or a state folder; "
        "on the copy, run `swb down`, delete its state folder and join again"
    )


def explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, socket.gaierror):
        return "no such name"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):
        return os.strerror(error.errno).lower()
    return one_line(str(error) or type(error).__name__, 1000)
