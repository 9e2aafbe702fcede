"""Keeps a host from acting on tasks while it may be missing part of the log.

A restored host may have forgotten its own grants, so it grants nothing until it has caught up with
every member. Pruning waits likewise: an absent member may have posted work that depends on a
finished task.
"""

from collections.abc import Callable

from swb.log.database import RESTORED
from swb.node import Feature, Node
from swb.node.barrier import BARRIER_S
from swb.protocol.ids import host_of
from swb.protocol.limits import MINUTE_MS

CATCH_UP_EVERY_MS = 10 * MINUTE_MS


class RestoreGuard(Feature):
    def setup(self, node: Node) -> None:
        # By host: a moment of our elapsed time, as of which we hold all that it held.
        self._heard_ms: dict[str, int] = {}
        self._asking: set[str] = set()
        # Called inside the write that ends the pause after a restore.
        self.on_resume: list[Callable[[], None]] = []

    def reload(self) -> None:
        self.paused = bool(self.node.log.local(RESTORED, bool))

    def unheard(self, since_ms: int = 0) -> list[str]:
        others = self.node.members.others()
        return [member.id for member in others if self._heard_ms.get(member.id, -1) < since_ms]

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
        now_ms = self.node.log.elapsed_ms()
        for host in self.unheard(max(now_ms - CATCH_UP_EVERY_MS, 0)):
            if self.node.reaches(host) and host not in self._asking:
                self._asking.add(host)
                self.node.spawn(self._catch_up(host, now_ms))
        if self.paused and not self.unheard():
            await self.node.write(self.resume)

    async def _catch_up(self, host: str, now_ms: int) -> None:
        if await self.node.barrier.catch_up(host, BARRIER_S):
            self._heard_ms[host] = now_ms
        self._asking.remove(host)
