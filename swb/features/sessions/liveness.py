"""Whether each session is alive and busy. This travels on the links and is never logged."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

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
# `last_seen_ms` alone is announced at most this often. Other changes are announced at once.
LAST_SEEN_STEP_MS = 30_000
ANNOUNCE_GAP_S = 0.05
# Each process is looked at this often, so a killed harness is listed as gone within 5 s.
WATCH_EVERY_TICKS = 3

# Why a session waits for its person. swb neither wakes it nor shows it mail meanwhile.
Pause = Literal["new", "stopped", "approval", "unseen"]
_PAUSES = {
    "new": "has had no prompt yet, and does nothing until its user types one",
    "stopped": "was stopped by its user, and does nothing until they type again",
    "approval": "has asked its user for approval, and can't go on without it",
    "unseen": (
        "has asked its user for approval in a container, where swb can't see the answer, so mail "
        "waits for their next prompt"
    ),
}


class SessionPresence(Struct, array_like=True, gc=False):
    last_seen_ms: WallMs
    lease_idle: bool = False  # It is on a lease, and has made no call for LIVE_MS.
    activity: Activity | None = None
    wakeable: bool | None = None
    obstacle: str | None = None  # Why a session that could be woken can't be, just now.
    out_of_wakes: bool = False  # Whether the obstacle is a spent wake budget.
    pause: str | None = None  # A `Pause`, or one that only a later version knows.


class Liveness(Feature):
    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._presences: dict[str, SessionPresence] = {}
        self._called_ms: dict[str, float] = {}
        self._announced_ms: dict[str, float] = {}
        self._ticks = 0
        self._announce_due = asyncio.Event()
        # Each may bind a mailbox whose process has died to another, and then gives True.
        self.on_death: list[Callable[[Mailbox], Awaitable[bool]]] = []

    async def start(self) -> None:
        self.node.spawn(self._announce_forever())

    def presence(self, mailbox: Mailbox) -> SessionPresence | None:
        if mailbox.host == self.node.host:
            return self._presences.get(mailbox.id)
        presences = self.node.presence(mailbox.host, "sessions", dict[str, SessionPresence])
        return presences.get(mailbox.id) if presences else None

    def state(self, mailbox: Mailbox) -> State:
        if self._directory.is_gone(mailbox):
            return "gone"
        if not self.node.reaches(mailbox.host):
            return "unreachable"
        presence = self.presence(mailbox)
        return "idle" if presence and presence.lease_idle else "live"

    def why_paused(self, mailbox: Mailbox) -> str | None:
        """If a live session waits for its person, a sentence that says so, without a full stop."""
        presence = self.presence(mailbox)
        if not presence or not presence.pause or self.state(mailbox) != "live":
            return None
        words = _PAUSES.get(presence.pause, "is waiting for its user")
        return f"{self._directory.label(mailbox)} {words}"

    def touch(self, mailbox: Mailbox) -> SessionPresence:
        """Note a call from one of this host's sessions."""
        now_ms = self._called_ms[mailbox.id] = self.node.awake_ms()
        presence = self._presences.get(mailbox.id) or self._presences.setdefault(
            mailbox.id, SessionPresence(0)
        )
        presence.last_seen_ms = self.node.world.wall_ms()
        if presence.lease_idle or now_ms >= self._announced_ms.get(mailbox.id, 0):
            presence.lease_idle = False
            self._announced_ms[mailbox.id] = now_ms + LAST_SEEN_STEP_MS
            self._announce_due.set()
        if mailbox.ended == "lapsed":
            self.node.write_soon(partial(self._set_ended, mailbox, ended=None))
        return presence

    def report(
        self,
        mailbox: Mailbox,
        *,
        activity: Activity | None = None,
        wakeable: bool | None = None,
        obstacle: str | None = None,
        out_of_wakes: bool = False,
        pause: Pause | None = None,
    ) -> None:
        """Note what a session's harness says of it."""
        presence = self._presences.get(mailbox.id) or self.touch(mailbox)
        before = replace(presence)
        presence.activity, presence.pause = activity or presence.activity, pause
        if wakeable is not None:
            presence.wakeable, presence.obstacle, presence.out_of_wakes = (
                wakeable,
                obstacle,
                out_of_wakes,
            )
        if before != presence:
            self._announce_due.set()

    def has_died(self, mailbox: Mailbox) -> bool:
        return mailbox.process is not None and not processes.is_running(
            mailbox.pid, mailbox.process
        )

    async def tick(self) -> None:
        self._ticks += 1
        now_ms = self.node.awake_ms()
        active = [m for m in self._directory.local() if not m.ended and not m.is_operator]
        for mailbox in active:
            if mailbox.process is None:
                # A restart of agentd starts every lease afresh: the calls weren't logged.
                quiet_ms = now_ms - self._called_ms.setdefault(mailbox.id, now_ms)
                self._check_lease(mailbox, quiet_ms)
        for mailbox in active:
            if mailbox.process and (mailbox.pid + self._ticks) % WATCH_EVERY_TICKS == 0:
                if self.has_died(mailbox) and not await self._has_moved(mailbox):
                    self.node.write_soon(partial(self._set_ended, mailbox, ended="crashed"))
                await asyncio.sleep(0)

    async def _has_moved(self, mailbox: Mailbox) -> bool:
        for move in self.on_death:
            if self._directory.mailboxes.get(mailbox.id) != mailbox or await move(mailbox):
                return True
        return False

    def _check_lease(self, mailbox: Mailbox, quiet_ms: float) -> None:
        if quiet_ms > IDLE_MS:
            self.node.write_soon(partial(self._set_ended, mailbox, ended="lapsed"))
        elif quiet_ms > LIVE_MS:
            last_seen_ms = max(0, int(self.node.world.wall_ms() - quiet_ms))
            presence = self._presences.setdefault(mailbox.id, SessionPresence(last_seen_ms))
            if not presence.lease_idle:
                presence.lease_idle = True
                self._announce_due.set()

    def _set_ended(self, mailbox: Mailbox, *, ended: str | None) -> None:
        # If the mailbox changed while this write was queued, leave it to the next tick.
        if self._directory.mailboxes.get(mailbox.id) == mailbox and not mailbox.successor:
            self.node.emit(MailboxUpdated(replace(mailbox, ended=ended)))

    async def _announce_forever(self) -> None:
        while True:
            await self._announce_due.wait()
            self._announce_due.clear()
            mailboxes = self._directory.mailboxes
            for forgotten in self._called_ms.keys() - mailboxes.keys():
                for table in (self._presences, self._called_ms, self._announced_ms):
                    table.pop(forgotten, None)
            presences = {
                m: presence for m, presence in self._presences.items() if not mailboxes[m].ended
            }
            self.node.announce("sessions", presences)
            await asyncio.sleep(ANNOUNCE_GAP_S)
