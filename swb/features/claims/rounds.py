"""One round trip to every reachable member, after which each holds what the other held.

This is all that Lamport's mutual exclusion needs. A member that has answered can make no later
request without seeing ours, and we have seen every request that it made before.
"""

from dataclasses import dataclass, field

from swb.log.records import Heads
from swb.node.feature import Feature, Signal, on_signal
from swb.node.node import Node

# Signals can be lost, as when a link is replaced, so an unanswered one is sent again.
ASK_AGAIN_S = 0.5
ASKS = 4


class Ask(Signal, tag="claim.ask"):
    round_id: str
    heads: Heads


class Tell(Signal, tag="claim.tell"):
    round_id: str
    heads: Heads


@dataclass
class Round:
    removed: frozenset[str]  # As known when it began, and so known to everyone who answered.
    answers: dict[str, Heads] = field(default_factory=dict)
    heard: set[str] = field(default_factory=set)


class Rounds(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._running: dict[str, Round] = {}
        self._followed: Heads = {}

    async def run(self) -> Round:
        node = self.node
        ask = Ask(node.world.ulid(), self._heads())
        this = self._running[ask.round_id] = Round(frozenset(node.members.removed))
        asked: set[str] = set()

        def is_over() -> bool:
            this.heard.update(h for h, heads in this.answers.items() if self._holds(heads))
            # Looked up afresh, because an answer may reveal a member.
            awaited = [host for host in self.unheard(this) if node.reaches(host)]
            for host in awaited:
                if host not in asked and host not in this.answers:
                    asked.add(host)
                    node.signal(host, ask)
            return not awaited

        try:
            for _ in range(ASKS):
                asked.clear()
                if await node.wait_for([ask.round_id, "log", "routes"], is_over, ASK_AGAIN_S):
                    break
        finally:
            del self._running[ask.round_id]
        return this

    def unheard(self, this: Round) -> list[str]:
        members = self.node.members
        # A host removed since the round began may yet pass a claim to one that doesn't know.
        return sorted(
            host
            for host in members.all
            if host != self.node.host
            and host not in this.removed
            and (host not in this.heard or host in members.removed)
        )

    @on_signal
    def _asked(self, signal: Ask, host: str) -> None:
        self.node.spawn(self._answer(signal, host))

    async def _answer(self, ask: Ask, host: str) -> None:
        if await self.node.wait_for(["log"], lambda: self._holds(ask.heads), ASK_AGAIN_S * ASKS):
            self.node.signal(host, Tell(ask.round_id, self._heads()))

    @on_signal
    def _told(self, signal: Tell, host: str) -> None:
        if this := self._running.get(signal.round_id):
            this.answers.setdefault(host, signal.heads)
            self.node.wake(signal.round_id)

    def _holds(self, heads: Heads) -> bool:
        held = self.node.exchange.sync.heads
        return all(held.get(stream, 0) >= seq for stream, seq in heads.items())

    def _heads(self) -> Heads:
        """The committed heads, less the many that a later stream of their host already implies."""
        held = self.node.exchange.sync.heads
        if len(self._followed) < len(held):
            self._followed = dict(self.db.execute("SELECT stream, followed FROM streams"))
        return {s: seq for s, seq in held.items() if seq > self._followed.get(s, 0)}
