"""Knowing that this host holds all that another member held at some moment.

A restored host needs that before it grants again, as it may have forgotten its own grants. Pruning
needs it too, as an absent member may have posted work that depends on a finished task.
"""

from collections.abc import Callable

from swb.log.records import Heads
from swb.node.feature import Feature, Signal, on_signal
from swb.node.node import Node
from swb.protocol.ids import Count, host_of
from swb.protocol.limits import MINUTE_MS

RESTORED = "restored"
CALL_EVERY_MS = 10 * MINUTE_MS


class Called(Signal, tag="task.called"):
    elapsed_ms: Count


class Present(Signal, tag="task.present"):
    elapsed_ms: Count
    heads: Heads


class RestoreGuard(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._heard_ms: dict[str, int] = {}
        self._answers: dict[str, Present] = {}
        # Called inside the write that ends the pause after a restore.
        self.on_resume: list[Callable[[], None]] = []

    def reload(self) -> None:
        self.paused = bool(self.node.log.local(RESTORED, bool))

    def unheard(self, since_ms: int = 0) -> list[str]:
        others = self.node.members.others()
        return [member.id for member in others if self._heard_ms.get(member.id, -1) < since_ms]

    def heard_all_since(self, elapsed_ms: int) -> bool:
        return not self.unheard(elapsed_ms)

    def resume(self) -> None:
        """Inside a write: grant again."""
        self.node.log.set_local(RESTORED, None)
        self.paused = False
        self.node.changed("work")
        for listener in self.on_resume:
            listener()

    def settle(self) -> None:
        # Our own records coming back show a loss that `swb restore` didn't mark.
        log = self.node.log
        if not self.paused and any(
            header.stream != log.stream and host_of(header.stream) == self.node.host
            for header, _ in log.changes.records
        ):
            log.set_local(RESTORED, True)
            self.paused = True

    async def tick(self) -> None:
        log = self.node.log
        for host, answer in list(self._answers.items()):
            if all(log.holds(stream, seq) for stream, seq in answer.heads.items()):
                self._heard_ms[host] = self._answers.pop(host).elapsed_ms
        now_ms = log.elapsed_ms()
        for host in self.unheard(max(now_ms - CALL_EVERY_MS, 0)):
            if self.node.reaches(host):
                self.node.signal(host, Called(now_ms))
        if self.paused and not self.unheard():
            await self.node.write(self.resume)

    @on_signal
    def _called(self, signal: Called, host: str) -> None:
        self.node.signal(host, Present(signal.elapsed_ms, self.node.exchange.sync.heads))

    @on_signal
    def _present(self, signal: Present, host: str) -> None:
        self._answers[host] = signal
