"""What was last measured of each member, over a link or through a relay."""

from contextlib import suppress

from msgspec import DecodeError, Struct, json

from swb.log.records import WallMs
from swb.mesh.sync import PING_EVERY_MS
from swb.node.feature import Signal
from swb.node.node import Node
from swb.protocol.ids import Count
from swb.system.files import write_atomically


class Echo(Signal, tag="host.echo"):
    """A ping for a host with which we have no link."""

    sent_ms: float


class Echoed(Signal, tag="host.echoed"):
    sent_ms: float
    wall_ms: WallMs
    records: Count


class Contact(Struct):
    wall_ms: int  # By our clock.
    records: int  # The sum of its heads.
    round_trip_ms: float | None
    clock_skew_ms: float | None


class Contacts:
    """Kept in a file, and not in the log, so that an idle mesh logs nothing."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._sync = node.exchange.sync
        self._last: dict[str, Contact] = {}
        self._echoed_ms: dict[str, float] = {}
        self._reached: set[str] = set()

    def of(self, host: str) -> Contact | None:
        link, world = self._sync.links.get(host), self._node.world
        if link and link.heads:
            heard_ms = round(world.wall_ms() - (world.steady_ms() - link.heard_ms))
            records = sum(link.heads.values())
            self._last[host] = Contact(heard_ms, records, link.round_trip_ms, link.clock_skew_ms)
        return self._last.get(host)

    def lag(self, contact: Contact) -> int:
        return max(0, sum(self._sync.heads.values()) - contact.records)

    def tick(self) -> None:
        now_ms = self._node.world.steady_ms()
        for host, route in self._sync.routes.items():
            if route.hops == 1:
                self.of(host)
            elif now_ms >= self._echoed_ms.get(host, 0) + PING_EVERY_MS:
                self._echoed_ms[host] = now_ms
                self._node.signal(host, Echo(now_ms))
        if not self._reached <= self._sync.routes.keys():
            self.save()
        self._reached = set(self._sync.routes)

    def answer(self, echo: Echo, host: str) -> None:
        records = sum(self._sync.heads.values())
        self._node.signal(host, Echoed(echo.sent_ms, self._node.world.wall_ms(), records))

    def measure(self, echoed: Echoed, host: str) -> None:
        world = self._node.world
        if 0 <= echoed.sent_ms <= (now_ms := world.steady_ms()):
            trip_ms, wall_ms = now_ms - echoed.sent_ms, world.wall_ms()
            skew_ms = echoed.wall_ms + trip_ms / 2 - wall_ms
            self._last[host] = Contact(wall_ms, echoed.records, trip_ms, skew_ms)

    def load(self) -> None:
        with suppress(OSError, DecodeError):
            saved = (self._node.settings.state_dir / "contacts.json").read_bytes()
            self._last = json.decode(saved, type=dict[str, Contact])

    def save(self) -> None:
        if self._last:
            with suppress(OSError):
                path = self._node.settings.state_dir / "contacts.json"
                write_atomically(path, json.encode(self._last))
