"""Keeps a link open to every member: listens, dials with backoff, and settles duplicates."""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from swb.log.keys import HostKey, base32, host_id
from swb.log.world import World
from swb.mesh import addresses, handshake
from swb.mesh.handshake import Hello, Invite, Refused, TlsChannel, Welcome
from swb.mesh.members import Member
from swb.protocol.errors import InvalidArgument, PeerFault, StorageFull
from swb.protocol.text import one_line
from swb.settings import Settings

DEFAULT_PORT = 7781
FIRST_RETRY_S = 0.05
# A host that was just lost is tried every second, so that mail flows as soon as the network is
# back. One that is long gone is tried seldom: when it returns it dials us.
EAGER_RETRY_S, EAGER_FOR_MS, PATIENT_RETRY_S = 1.0, 10 * 60_000, 15.0
# Each address gets this head start over the next.
STAGGER_S = 0.2
# Two links that open this close together were dialed from both ends at once.
CROSSING_MS = 2000
# Each costs a TLS buffer. Past this the oldest is dropped, so idle ones can't lock members out.
MAX_UNAUTHENTICATED = 48

# A peer's address may not even parse, or be a name that DNS can't encode.
LINK_ERRORS = (OSError, PeerFault, Refused, InvalidArgument, StorageFull, UnicodeError)


class Host(Protocol):
    """What the links need of the host that they serve."""

    def hello(self, run: str) -> Hello: ...
    async def admit(self, hello: Hello, run: str) -> Welcome: ...
    async def exchange(self, peer: str, channel: TlsChannel) -> str: ...
    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]": ...


@dataclass
class Neighbour:
    """This host's dealings with one member."""

    channel: TlsChannel | None = None
    dialer: str = ""  # The host that dialed the open link.
    since_ms: float = 0  # When the link last opened or closed.
    address: str | None = None  # The last one that worked.
    hints: dict[str, None] = field(default_factory=dict)
    problem: str | None = None
    runs: list[str] = field(default_factory=list)
    cloned: bool = False
    nudged: asyncio.Event = field(default_factory=asyncio.Event)
    dialing: "asyncio.Task[None] | None" = None


class Links:
    def __init__(self, host: Host, key: HostKey, settings: Settings, world: World) -> None:
        self._host = host
        self._key = key
        self._settings = settings
        self._world = world
        self._run = base32(world.random_bytes(10))
        self._members: dict[str, Member] = {}
        self._unauthenticated: dict[asyncio.Task[Any], None] = {}
        self.neighbours: dict[str, Neighbour] = {}
        self.port: int | None = None

    def listen(self) -> None:
        """Open the mesh port, if it isn't open."""
        configured, folder = self._settings.mesh_listen, self._settings.state_dir
        if self.port is None and configured != "off":
            default = f":{DEFAULT_PORT}"
            listener = addresses.listen(
                "SWB_MESH_LISTEN", configured, default, folder / "mesh.port"
            )
            self.port = listener.getsockname()[1]
            self._host.spawn(self._accept_forever(listener))

    def addresses(self) -> list[str]:
        return addresses.advertised(self._settings.mesh_listen, self.port) if self.port else []

    def keep_linked(self, members: Sequence[Member]) -> None:
        """Dial these members, and no others."""
        before, self._members = self._members, {member.id: member for member in members}
        for member in members:
            neighbour = self._neighbour(member.id)
            if neighbour.dialing is None or neighbour.dialing.done():
                neighbour.dialing = self._host.spawn(self._dial_forever(member.id, neighbour))
            elif before.get(member.id) != member:
                neighbour.nudged.set()

    def hint(self, host: str, address: str) -> None:
        """Try an address that discovery suggests. The handshake decides who is really there."""
        neighbour = self._neighbour(host)
        if address not in neighbour.hints:
            neighbour.hints = dict.fromkeys([address, *neighbour.hints][:16])
            neighbour.nudged.set()

    async def introduce(self, invite: Invite, hello: Hello) -> Welcome:
        """Present an invite to the host that made it."""
        channel, address = await self._connect(invite.profile.addresses, invite.key)
        try:
            welcome = await handshake.greet(channel, self._key, invite.key, hello)
        finally:
            channel.close()
        self._neighbour(host_id(invite.key)).address = address
        return welcome

    def _neighbour(self, host: str) -> Neighbour:
        return self.neighbours.setdefault(host, Neighbour(since_ms=self._world.steady_ms()))

    # Dialing

    async def _dial_forever(self, host: str, neighbour: Neighbour) -> None:
        retry_s = FIRST_RETRY_S
        while member := self._members.get(host):
            neighbour.nudged.clear()
            if neighbour.channel:
                await neighbour.nudged.wait()
                continue
            started_ms = self._world.steady_ms()
            try:
                await self._dial(member, neighbour)
            except LINK_ERRORS as error:
                if not neighbour.channel:
                    neighbour.problem = explain(error)
            now_ms = self._world.steady_ms()
            was_up = neighbour.since_ms - started_ms > 2 * CROSSING_MS
            eager = now_ms - neighbour.since_ms < EAGER_FOR_MS
            longest_s = EAGER_RETRY_S if eager else PATIENT_RETRY_S
            retry_s = FIRST_RETRY_S if was_up else min(retry_s * 2, longest_s)
            jitter = 0.5 + self._world.random_bytes(1)[0] / 512
            with suppress(TimeoutError):
                await asyncio.wait_for(neighbour.nudged.wait(), retry_s * jitter)

    async def _dial(self, member: Member, neighbour: Neighbour) -> None:
        known = [neighbour.address, *neighbour.hints, *member.profile.addresses]
        channel, address = await self._connect(list(dict.fromkeys(filter(None, known))), member.key)
        try:
            if neighbour.channel:
                return
            hello = self._host.hello(self._run)
            welcome = await handshake.greet(channel, self._key, member.key, hello)
            neighbour.address = address
            self._check_run(neighbour, welcome.run, member.profile.name)
            await self._serve(member.id, channel, dialer=self._key.host)
        finally:
            channel.close()

    async def _connect(self, candidates: Sequence[str], key: bytes) -> tuple[TlsChannel, str]:
        """The first of some addresses at which the key's holder answers."""
        problems = []

        async def attempt(address: str, delay_s: float) -> tuple[TlsChannel, str] | None:
            await asyncio.sleep(delay_s)
            try:
                return await handshake.connect(address, key), address
            except LINK_ERRORS as error:
                problems.append(f"{address}: {explain(error)}")
                return None

        winner = None
        async with asyncio.TaskGroup() as group:
            attempts = [
                group.create_task(attempt(address, min(place, 5) * STAGGER_S))
                for place, address in enumerate(candidates)
            ]
            for finished in asyncio.as_completed(attempts):
                if winner := await finished:
                    break
            for task in attempts:
                if not task.cancel() and (other := task.result()) and other is not winner:
                    other[0].close()
        if winner is None:
            raise ConnectionError("; ".join(problems) or "it has no address that we know of")
        return winner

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
                    continue
                if len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
                    oldest = next(iter(self._unauthenticated))
                    del self._unauthenticated[oldest]
                    oldest.cancel()
                task = self._host.spawn(self._answer(connection, context))
                self._unauthenticated[task] = None
                task.add_done_callback(lambda done: self._unauthenticated.pop(done, None))
                await asyncio.sleep(0)

    async def _answer(self, connection: socket.socket, context: Any) -> None:
        loop = asyncio.get_running_loop()
        reader = asyncio.StreamReader()
        protocol: Callable[[], asyncio.StreamReaderProtocol] = partial(
            asyncio.StreamReaderProtocol, reader
        )
        with suppress(*LINK_ERRORS):
            transport, stream = await loop.connect_accepted_socket(
                protocol, connection, ssl=context, ssl_handshake_timeout=handshake.HANDSHAKE_S
            )
            try:
                channel = TlsChannel(reader, asyncio.StreamWriter(transport, stream, reader, loop))
                nonce = self._world.random_bytes(32)
                hello = await handshake.challenge(channel, self._key, nonce, self._admit)
                task = asyncio.current_task()
                assert task
                self._unauthenticated.pop(task, None)
                if hello.secret is None:
                    await self._serve(host_id(hello.key), channel, dialer=host_id(hello.key))
            finally:
                transport.close()
                loop.call_later(1, transport.abort)  # After a refusal has had time to leave.

    async def _admit(self, hello: Hello) -> Welcome:
        welcome = await self._host.admit(hello, self._run)
        if hello.secret is None:
            self._check_run(self._neighbour(host_id(hello.key)), hello.run, hello.profile.name)
        return welcome

    # Both directions

    def _check_run(self, neighbour: Neighbour, run: str, name: str) -> None:
        """A restart never brings an earlier run back, so if one returns, two are alive."""
        if run not in neighbour.runs:
            neighbour.runs = [*neighbour.runs[-7:], run]
        elif run != neighbour.runs[-1] and not neighbour.cloned:
            neighbour.cloned = True
            neighbour.runs = [*(other for other in neighbour.runs if other != run), run]
        elif run != neighbour.runs[-1] and neighbour.channel:
            raise Refused(cloned(name))

    async def _serve(self, host: str, channel: TlsChannel, *, dialer: str) -> None:
        neighbour, now_ms = self._neighbour(host), self._world.steady_ms()
        crossed = neighbour.channel and now_ms - neighbour.since_ms < CROSSING_MS
        if crossed and neighbour.dialer < dialer:
            return  # Both ends keep the link that the lower id dialed.
        neighbour.channel, neighbour.dialer, neighbour.since_ms = channel, dialer, now_ms
        neighbour.problem = None
        reason = None
        try:
            reason = await self._host.exchange(host, channel)
        finally:
            channel.close()
            if neighbour.channel is channel:
                neighbour.channel, neighbour.since_ms = None, self._world.steady_ms()
                neighbour.problem = reason
                neighbour.nudged.set()


def cloned(name: str) -> str:
    return (
        f"two running hosts share the key of {name}, as after copying a VM or a state folder; "
        "on the copy, run `swb down`, delete its state folder and join again"
    )


def explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    if isinstance(error, ConnectionRefusedError):
        return "connection refused"
    return one_line(getattr(error, "strerror", None) or str(error) or type(error).__name__, 1000)
