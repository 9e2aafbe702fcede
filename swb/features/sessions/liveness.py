"""Whether each session is alive and busy. This travels on the links and is never logged."""

import asyncio
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from swb.features.sessions.directory import Directory, Mailbox, MailboxUpdated
from swb.features.sessions.shapes import Activity, State
from swb.log.records import WallMs
from swb.node import Feature, Node
from swb.protocol.limits import HOUR_MS, MINUTE_MS
from swb.system import processes

LIVE_MS = 15 * MINUTE_MS
IDLE_MS = 6 * HOUR_MS
# Other hosts hear of a mere call this seldom, and of any real change at once.
LAST_SEEN_STEP_MS = 30_000
ANNOUNCE_GAP_S = 0.05
# Each process is looked at this often, so a killed harness is listed as gone within 5 s.
WATCH_EVERY_TICKS = 3


class Pulse(Struct, array_like=True, gc=False):
    last_seen_ms: WallMs
    lease_idle: bool = False
    activity: Activity | None = None
    wakeable: bool | None = None
    obstacle: str | None = None  # Why a session that could be woken can't be, just now.
    out_of_wakes: bool = False  # Whether the obstacle is a spent wake budget.


class Liveness(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._directory = node.feature(Directory)
        self._pulses: dict[str, Pulse] = {}
        self._called_ms: dict[str, float] = {}
        self._announced_ms: dict[str, float] = {}
        self._ticks = 0
        self._announce_due = asyncio.Event()

    async def start(self) -> None:
        self.node.spawn(self._announce_forever())

    def pulse(self, mailbox: Mailbox) -> Pulse | None:
        if mailbox.host == self.node.host:
            return self._pulses.get(mailbox.id)
        pulses = self.node.presence(mailbox.host, "sessions", dict[str, Pulse])
        return pulses.get(mailbox.id) if pulses else None

    def state(self, mailbox: Mailbox) -> State:
        if self._directory.is_gone(mailbox):
            return "gone"
        if not self.node.reaches(mailbox.host):
            return "unreachable"
        pulse = self.pulse(mailbox)
        return "idle" if pulse and pulse.lease_idle else "live"

    def touch(self, mailbox: Mailbox) -> Pulse:
        """Note a call from one of this host's sessions."""
        now_ms = self._called_ms[mailbox.id] = self.node.world.steady_ms()
        pulse = self._pulses.get(mailbox.id) or self._pulses.setdefault(mailbox.id, Pulse(0))
        pulse.last_seen_ms = self.node.world.wall_ms()
        if pulse.lease_idle or now_ms >= self._announced_ms.get(mailbox.id, 0):
            pulse.lease_idle = False
            self._announced_ms[mailbox.id] = now_ms + LAST_SEEN_STEP_MS
            self._announce_due.set()
        if mailbox.ended == "lapsed":
            self.node.write_soon(partial(self._set_ended, mailbox, ended=None))
        return pulse

    def report(
        self,
        mailbox: Mailbox,
        *,
        activity: Activity | None = None,
        wakeable: bool | None = None,
        obstacle: str | None = None,
        out_of_wakes: bool = False,
    ) -> None:
        """Note what a session's harness says of it."""
        pulse = self._pulses.get(mailbox.id) or self.touch(mailbox)
        before = (pulse.activity, pulse.wakeable, pulse.obstacle)
        pulse.activity = activity or pulse.activity
        if wakeable is not None:
            pulse.wakeable, pulse.obstacle, pulse.out_of_wakes = wakeable, obstacle, out_of_wakes
        if before != (pulse.activity, pulse.wakeable, pulse.obstacle):
            self._announce_due.set()

    def has_died(self, mailbox: Mailbox) -> bool:
        return mailbox.process is not None and not processes.is_running(
            mailbox.pid, mailbox.process
        )

    async def tick(self) -> None:
        self._ticks += 1
        now_ms = self.node.world.steady_ms()
        active = [m for m in self._directory.local() if not m.ended and not m.is_operator]
        for mailbox in active:
            if mailbox.process is None:
                # A restart of agentd starts every lease afresh: the calls weren't logged.
                quiet_ms = now_ms - self._called_ms.setdefault(mailbox.id, now_ms)
                self._check_lease(mailbox, quiet_ms)
        for mailbox in active:
            if mailbox.process and (mailbox.pid + self._ticks) % WATCH_EVERY_TICKS == 0:
                if self.has_died(mailbox):
                    self.node.write_soon(partial(self._set_ended, mailbox, ended="crashed"))
                await asyncio.sleep(0)

    def _check_lease(self, mailbox: Mailbox, quiet_ms: float) -> None:
        if quiet_ms > IDLE_MS:
            self.node.write_soon(partial(self._set_ended, mailbox, ended="lapsed"))
        elif quiet_ms > LIVE_MS:
            last_seen_ms = max(0, int(self.node.world.wall_ms() - quiet_ms))
            pulse = self._pulses.setdefault(mailbox.id, Pulse(last_seen_ms))
            if not pulse.lease_idle:
                pulse.lease_idle = True
                self._announce_due.set()

    def _set_ended(self, mailbox: Mailbox, *, ended: str | None) -> None:
        # If anything has changed it since we looked, the next look will judge it afresh.
        if self._directory.mailboxes.get(mailbox.id) == mailbox and not mailbox.successor:
            self.node.emit(MailboxUpdated(replace(mailbox, ended=ended)))

    async def _announce_forever(self) -> None:
        while True:
            await self._announce_due.wait()
            self._announce_due.clear()
            mailboxes = self._directory.mailboxes
            for forgotten in self._called_ms.keys() - mailboxes.keys():
                for table in (self._pulses, self._called_ms, self._announced_ms):
                    table.pop(forgotten, None)
            pulses = {m: pulse for m, pulse in self._pulses.items() if not mailboxes[m].ended}
            self.node.announce("sessions", pulses)
            await asyncio.sleep(ANNOUNCE_GAP_S)
