"""Inviting, joining, listing and removing hosts."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from typing import Annotated, Any

from msgspec import Meta, Struct, json

from swb import __version__
from swb.files import write_atomically
from swb.log.keys import Purpose, host_id, is_signed
from swb.log.store import Changes
from swb.mesh.handshake import Hello, Invite, Refused, Voucher, Welcome
from swb.mesh.links import LINK_ERRORS, Links, cloned, explain
from swb.mesh.members import Described, Member, Profile, Removed, Vouched
from swb.node.exchange import Channel
from swb.node.feature import Feature
from swb.node.node import Node
from swb.node.operations import Answer, Request, Verb, doc, operation
from swb.protocol.envelope import time_at
from swb.protocol.errors import Conflict, Forbidden, NotFound, Unreachable
from swb.protocol.ids import Name
from swb.protocol.limits import DAY_MS, MINUTE_MS
from swb.protocol.text import suggestion
from swb.protocol.view import Block, Line, Table

DESCRIBE_EVERY_TICKS = 5
FIRST_SYNC_S = 10


class MakeInvite(Request):
    minutes: Annotated[float, Meta(gt=0, le=7 * 24 * 60), doc("How long it is valid.")] = 60


class Invitation(Answer):
    code: str
    expires_at: datetime
    warning: str

    def view(self) -> Iterable[Block]:
        yield "On the other host, run:\n"
        yield Line(f"  swb up --join {self.code}\n", "bold")
        yield f"It works once, until {self.expires_at.astimezone():%b %d %H:%M}. {self.warning}"


class Join(Request):
    code: Annotated[str, Meta(max_length=4096), doc("From `swb invite` on any member.")]


class ListHosts(Request):
    pass


class RemoveHost(Request):
    name: Annotated[Name, doc("The host's name, or its id.")]


class HostRow(Struct, omit_defaults=True):
    name: str
    connected: bool
    id: str
    route: str | None = None
    address: str | None = None
    round_trip_ms: float | None = None
    version: str | None = None
    problem: str | None = None


class HostList(Answer):
    hosts: list[HostRow]

    def view(self) -> Iterable[Block]:
        rows = [(h.name, h.route or "unreachable", h.address, h.version) for h in self.hosts]
        yield Table(["host", "route", "address", "version"], rows, "")
        yield from (Line(f"{h.name}: {h.problem}", "yellow") for h in self.hosts if h.problem)


class Ticket(Struct):
    """An invite as its maker keeps it, on this host alone."""

    expires_ms: int
    used_by: str | None = None


class Hosts(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.members = node.members
        # None in the simulator, which has a network of its own.
        self.links: Links | None = None
        self._revision = -1
        self._ticks = 0
        self._saved = b""
        self._joining = asyncio.Lock()

    def use_network(self) -> None:
        self.links = Links(self, self.node.log.key, self.node.settings, self.node.world)
        self.node.on_commit.append(self._follow_members)

    async def start(self) -> None:
        if self.links:
            await self.node.write(self._recall_members)
            if self.members.others() or self._tickets():
                self.links.listen()
        await self.node.write(self._describe)

    async def tick(self) -> None:
        self._ticks += 1
        if self._ticks % DESCRIBE_EVERY_TICKS == 0 and self._is_misdescribed():
            await self.node.write(self._describe)

    @operation(verb=Verb("invite", "swb invite --minutes 10"), mcp=False)
    async def invite(self, request: MakeInvite) -> Invitation:
        """Make a single-use code with which another host can join."""
        if self.links:
            self.links.listen()
            if not self.links.addresses():
                raise Conflict("SWB_MESH_LISTEN is off, so nobody could use an invite from here.")
        secret, now_ms = self.node.world.random_bytes(16), self.node.world.wall_ms()
        ticket = Ticket(now_ms + round(request.minutes * MINUTE_MS))

        def keep() -> None:
            # Spent ones stay for a while, to tell a late joiner why it failed.
            kept = {k: t for k, t in self._tickets().items() if t.expires_ms > now_ms - 7 * DAY_MS}
            self.node.log.set_local("invites", {**kept, sha256(secret).hexdigest(): ticket})
            self._describe()

        await self.node.write(keep)
        profile = Profile(self.node.name, self._profile().addresses)
        return Invitation(
            Invite(self.node.log.key.public, secret, profile).code(),
            time_at(ticket.expires_ms),
            "Whoever joins will see the whole log: every message, claim and task.",
        )

    @operation(verb=Verb("join", "swb join swb1...", arguments=["code"]), mcp=False)
    async def join(self, request: Join) -> HostList:
        """Join the mesh of the host that made an invite."""
        invite = Invite.parse(request.code)
        inviter, name = host_id(invite.key), invite.profile.name
        assert self.links
        async with self._joining:
            if inviter == self.node.host:
                raise Conflict("This host made that invite. Use it on the host that is to join.")
            if inviter not in self.members.all and len(self.members.all) > 1:
                raise Conflict(
                    "This host is already in another mesh. To join a second one, "
                    "set SWB_STATE_DIR to a new folder."
                )
            self.links.listen()
            hello = Hello(self.node.log.key.public, "", self._profile(), secret=invite.secret)
            try:
                welcome = await self.links.introduce(invite, hello)
            except Refused as refusal:
                raise Forbidden(f"Can't join {name}: {explain(refusal)}.") from None
            except LINK_ERRORS as error:
                raise Unreachable(
                    f"{name} is unreachable ({explain(error)}). Check that its agentd is running "
                    "and that its mesh port is open to this host, then use the same code again."
                ) from None
            await self.accept_welcome(invite, welcome)
        await self.node.wait_for(["log", "routes"], lambda: self._caught_up(inviter), FIRST_SYNC_S)
        return await self.hosts(ListHosts())

    @operation(verb=Verb("hosts", "swb hosts"), read_only=True)
    async def hosts(self, request: ListHosts) -> HostList:
        """List the hosts of the mesh, and how this one reaches each."""
        me = self._profile()
        address = next(iter(me.addresses), None)
        rows = [HostRow(me.name, True, self.node.host, "this host", address, None, me.version)]
        others = sorted(self.members.others(), key=lambda member: member.profile.name)
        return HostList(rows + [self._row(member) for member in others])

    @operation(
        verb=Verb("hosts remove", "swb hosts remove old-laptop", arguments=["name"]), mcp=False
    )
    async def host_remove(self, request: RemoveHost) -> HostList:
        """Remove a host from the mesh, for good."""

        def remove() -> None:
            found = self.members.named(request.name)
            if not found:
                names = [member.profile.name for member in self.members.others()]
                raise NotFound(
                    f"No host is called {request.name!r}.{suggestion(request.name, names)}"
                )
            if len(found) > 1:
                ids = " or ".join(member.id for member in found)
                raise Conflict(f"Several hosts are called {request.name!r}. Use an id: {ids}.")
            self.node.emit(Removed(found[0].id))

        await self.node.write(remove)
        return await self.hosts(ListHosts())

    def _row(self, member: Member) -> HostRow:
        sync = self.node.exchange.sync
        row = HostRow(member.profile.name, self.node.reaches(member.id), member.id)
        row.version = member.profile.version or None
        if route := sync.routes.get(member.id):
            row.route = "direct" if route.hops == 1 else f"via {self.members.name(route.via)}"
        if (link := sync.links.get(member.id)) and link.round_trip_ms is not None:
            row.round_trip_ms = round(link.round_trip_ms, 1)
        if self.links and (neighbour := self.links.neighbours.get(member.id)):
            row.address = neighbour.address or next(iter(member.profile.addresses), None)
            row.problem = cloned(row.name) if neighbour.cloned else neighbour.problem
        return row

    def _caught_up(self, host: str) -> bool:
        link = self.node.exchange.sync.links.get(host)
        heads = link.heads.items() if link else ()
        return bool(heads) and all(self.node.log.holds(stream, seq) for stream, seq in heads)

    # What the links ask of this host

    def hello(self, run: str) -> Hello:
        log = self.node.log
        return Hello(log.key.public, run, Profile(self.node.name), log.local("voucher", Voucher))

    async def admit(self, hello: Hello, run: str) -> Welcome:
        host, key = host_id(hello.key), self.node.log.key
        if host == self.node.host:
            raise Refused(cloned(self.node.name))
        if host in self.members.removed:
            raise Refused(
                f"{hello.profile.name} was removed from this mesh; it can join again only from a "
                "new state folder"
            )
        if secret := hello.secret:
            await self.node.write(lambda: self._redeem(hello, secret))
            voucher = Voucher(key.public, key.sign(Purpose.VOUCHER, hello.key))
            return Welcome(run, self.node.log.clock, voucher)
        if not (self.members.is_member(host) or self._is_vouched_for(hello)):
            raise Refused(f"{self.node.name} doesn't know {hello.profile.name} as a member")
        return Welcome(run, self.node.log.clock)

    async def exchange(self, peer: str, channel: Channel) -> str:
        return await self.node.exchange.serve(peer, channel)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        return self.node.spawn(work)

    async def accept_welcome(self, invite: Invite, welcome: Welcome) -> None:
        def enter() -> None:
            self.node.log.observe_clock(welcome.clock)
            self.node.log.set_local("voucher", welcome.voucher)
            self._describe()
            self.node.emit(Vouched(invite.key, invite.profile))

        await self.node.write(enter)

    def _redeem(self, hello: Hello, secret: bytes) -> None:
        host, name, tickets = host_id(hello.key), hello.profile.name, self._tickets()
        ticket = tickets.get(sha256(secret).hexdigest())
        again = "run `swb invite` on a member for a new one"
        if ticket is None:
            raise Refused(f"it knows of no such invite; {again}")
        if ticket.used_by == host:
            return  # Our answer was lost, and this is a retry.
        if ticket.used_by:
            user = self.members.name(ticket.used_by)
            raise Refused(f"that invite was already used by {user}; {again}")
        if self.node.world.wall_ms() > ticket.expires_ms:
            raise Refused(f"that invite has expired; {again}")
        if any(member.id != host for member in self.members.named(name)):
            raise Refused(
                f"the name {name!r} is taken in that mesh; run `swb down`, set SWB_HOST to another "
                "name, run `swb up`, and use the same code again"
            )
        ticket.used_by = host
        self.node.log.set_local("invites", tickets)
        self.node.emit(Vouched(hello.key, hello.profile))

    def _is_vouched_for(self, hello: Hello) -> bool:
        voucher = hello.voucher
        return (
            voucher is not None
            and self.members.is_member(host_id(voucher.inviter))
            and is_signed(voucher.inviter, Purpose.VOUCHER, hello.key, voucher.signature)
        )

    def _tickets(self) -> dict[str, Ticket]:
        return self.node.log.local("invites", dict[str, Ticket]) or {}

    # Keeping the log, the links and the state folder in step

    def _profile(self) -> Profile:
        addresses = self.links.addresses() if self.links else []
        return Profile(self.node.name, tuple(addresses), __version__)

    def _is_misdescribed(self) -> bool:
        return self.members.all[self.node.host].profile != self._profile()

    def _describe(self) -> None:
        if self._is_misdescribed():
            self.node.emit(Described(self._profile()))

    def _follow_members(self, _changes: Changes) -> None:
        if self.links and self._revision != self.members.revision:
            self._revision = self.members.revision
            others = self.members.others() if self.members.is_member(self.node.host) else []
            self.links.keep_linked(others)
            saved = json.encode(others)
            if saved != self._saved:
                # The log has the same facts, so a full disk here loses nothing.
                with suppress(OSError):
                    write_atomically(self.node.settings.state_dir / "members.json", saved)
                    self._saved = saved

    def _recall_members(self) -> None:
        """After the database is lost, or restored from before the join, find the mesh again."""
        path = self.node.settings.state_dir / "members.json"
        if len(self.members.all) == 1 and path.exists():
            for member in json.decode(path.read_bytes(), type=list[Member]):
                self.node.emit(Vouched(member.key, member.profile))
