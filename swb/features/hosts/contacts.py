"""What was last measured of each member, over a link or through a relay."""

from contextlib import suppress

from msgspec import DecodeError, Struct, field, json

from swb.log.records import WallMs
from swb.mesh.sync import PING_EVERY_MS
from swb.node import Node, PeerReply, PeerRequest, RequestId
from swb.protocol.ids import Count
from swb.system.files import write_atomically


class Echoed(PeerReply, tag="host.echoed", kw_only=True):
    since = 1
    wall_ms: WallMs
    records: Count  # The sum of its heads.
    id: RequestId = field(name="sent_ms", default="")


class Echo(PeerRequest[Echoed], tag="host.echo"):
    """A ping for a host with which we have no link."""

    since = 1
    id: RequestId = field(name="sent_ms", default="")


class Contact(Struct):
    wall_ms: int  # By our clock.
    records: int  # The sum of its heads.
    round_trip_ms: float | None
    clock_skew_ms: float | None


class Contacts:
    """Kept in a file, and not in the log, so that an idle mesh logs nothing."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._path = node.settings.state_dir / "contacts.json"
        self._last: dict[str, Contact] = {}
        self._echoed_ms: dict[str, float] = {}
        self._reached: set[str] = set()

    def of(self, host: str) -> Contact | None:
        link, world = self._node.links.get(host), self._node.world
        if link and link.heads:
            heard_ms = round(world.wall_ms() - (world.steady_ms() - link.heard_ms))
            records = sum(link.heads.values())
            self._last[host] = Contact(heard_ms, records, link.round_trip_ms, link.clock_skew_ms)
        return self._last.get(host)

    def lag(self, contact: Contact) -> int:
        return max(0, sum(self._node.heads.values()) - contact.records)

    def tick(self) -> None:
        now_ms = self._node.world.steady_ms()
        for host, route in self._node.routes.items():
            if route.hops == 1:
                self.of(host)
            elif now_ms >= self._echoed_ms.get(host, 0) + PING_EVERY_MS:
                self._echoed_ms[host] = now_ms
                self._node.spawn(self._measure(host))
        if not self._reached <= self._node.routes.keys():
            self.save()
        self._reached = set(self._node.routes)

    async def _measure(self, host: str) -> None:
        world = self._node.world
        sent_ms = world.steady_ms()
        if echoed := await self._node.requests.ask(host, Echo(), PING_EVERY_MS / 1000):
            trip_ms, wall_ms = world.steady_ms() - sent_ms, world.wall_ms()
            skew_ms = echoed.wall_ms + trip_ms / 2 - wall_ms
            self._last[host] = Contact(wall_ms, echoed.records, trip_ms, skew_ms)

    def load(self) -> None:
        with suppress(OSError, DecodeError):
            self._last = json.decode(self._path.read_bytes(), type=dict[str, Contact])

    def save(self) -> None:
        if self._last:
            with suppress(OSError):
                write_atomically(self._path, json.encode(self._last))
