"""Asks neighbours again for the records that a salvage could not read."""

from functools import partial
from typing import TYPE_CHECKING

from swb.log import losses
from swb.log.records import Heads
from swb.protocol.ids import host_of

if TYPE_CHECKING:
    from swb.node.node import Node

# A neighbour sends a stream from its first gap on, and a long one takes a while to reach the last.
FIRST_WAIT_MS = 2000
LONGEST_WAIT_MS = 300_000
_AT_START = "a crash may have cut a refill short"


class Refill:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._asked: list[tuple[str, str]] = []  # A neighbour, and the host whose records it sends.
        self._situation: object = _AT_START
        self._turn = 0
        self._wait_ms = FIRST_WAIT_MS
        self._ask_at_ms = 0.0

    async def tick(self) -> None:
        node, log = self._node, self._node.log
        if not log.missing and not self._situation:
            return
        offers = {peer: heads for peer in node.links if (heads := self._offer(peer))}
        situation = (len(log.missing), sorted(offers)) if log.missing else None
        # It refolds the log, so it waits until the records have stopped coming.
        refilled_from = log.local(losses.REFILLED_FROM, int)
        if refilled_from and situation in (None, self._situation):
            await node.write(partial(losses.move_past_cursors, log))
        if situation != self._situation:
            if situation or self._situation is not _AT_START:
                node.wake("log")  # For barriers.
                node.announce("missing", len(log.missing))  # Which makes the dashboard look again.
            self._situation, self._wait_ms, self._ask_at_ms = situation, FIRST_WAIT_MS, 0
        if node.world.steady_ms() >= self._ask_at_ms:
            self._ask_at_ms = node.world.steady_ms() + self._wait_ms
            self._wait_ms = min(2 * self._wait_ms, LONGEST_WAIT_MS)
            self._ask_one_of(offers)
        if self._is_hopeless():
            await node.write(lambda: losses.give_up(log) if self._is_hopeless() else None)

    def _is_hopeless(self) -> bool:
        node = self._node
        return (
            bool(node.log.missing) and not any(map(self._offer, node.links)) and not self.unheard()
        )

    def unheard(self) -> list[str]:
        """The members that haven't said what they hold."""
        node, links = self._node, self._node.links
        # By their streams too, because what is missing may be the event that made one a member.
        hosts = {*node.members.all, *map(host_of, node.heads)}
        others = sorted(hosts - {node.host, *node.members.removed})
        return [host for host in others if host not in links or not links[host].heads]

    def _offer(self, peer: str) -> Heads:
        """For each stream, the record before the first missing one that a neighbour holds."""
        theirs, offer = self._node.links[peer].heads, dict[str, int]()
        for stream, seq in self._node.log.missing:
            if seq <= theirs.get(stream, 0):
                offer[stream] = min(offer.get(stream, seq), seq - 1)
        return offer

    def _ask_one_of(self, offers: dict[str, Heads]) -> None:
        peer, hosts = "", list[str]()
        if offers:
            self._turn += 1
            peer = sorted(offers)[self._turn % len(offers)]
            hosts = sorted({host_of(stream) for stream in offers[peer]})
        asked, self._asked = self._asked, [(peer, host) for host in hosts]
        for each in asked:
            self._node.exchange.rewind(*each, {})
        for host in hosts:
            self._node.exchange.rewind(peer, host, offers[peer])
