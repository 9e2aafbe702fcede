"""What each session has been told, what it is being told, and whether it may be woken.

Every route takes mail as an offer. Only one offer is open at a time, so routes can't show a
message twice, and mail counts as shown only when the offer's receipt comes back.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct

from swb.features.mail import Mail
from swb.features.mail.inboxes import InboxEntry
from swb.features.sessions import Mailbox
from swb.features.sessions.directory import OPERATOR
from swb.node.feature import Feature
from swb.node.node import Node
from swb.protocol import framing

T = TypeVar("T")

# Longer than a hook may take, so by then a receipt has come or never will.
OFFER_S = 3.0
NOTES_BYTES = 3_000
ENTRIES_AT_ONCE = 100
# A wake waits for this much quiet, so that a burst starts one turn, but for no longer than that.
QUIET_S = 0.025
LONGEST_GATHER_S = 0.5


class WakeSettings(Struct):
    budget: Annotated[int, Meta(ge=0)] = 30  # Wakes in a row without a prompt from a person.


@dataclass
class Offer:
    token: str
    text: str
    entries: list[InboxEntry]
    notes: list[str]


@dataclass
class Line:
    """One mailbox's line to its harness. None of this outlives agentd."""

    id: str
    busy: bool | None = None
    turns: int = 0  # Rises when a turn starts or ends, which outdates whatever waited before.
    notes: dict[str, str] = field(default_factory=dict)  # swb's own words, by subject.
    offer: Offer | None = None
    wakes: int = 0
    only_agents_until: int = 0  # How far its inbox has been searched for a person's mail.
    has_route: bool = False
    obstacle: str | None = None  # Why a wake by its route would fail just now.
    hooked: bool = False
    headless: bool = False  # A script runs it, whose result mail must not delay or replace.
    open_subagents: int = 0
    passed_over: str = ""  # The latest Codex thread that its terminal was seen to open.
    orders: list[dict[str, Any]] = field(default_factory=list)  # For its channel to carry out.


class Delivery(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._mail = node.feature(Mail)
        self._inboxes = self._mail.inboxes
        self._directory = self._mail.directory
        self._liveness = self._mail.sessions.liveness
        self._budget = node.settings.section("wake", WakeSettings).budget
        self._offers: dict[str, tuple[Line, Offer]] = {}
        self.lines: dict[str, Line] = {}
        self._directory.on_change.append(self._mailbox_changed)
        self._mail.warners.append(self._warn_sender)

    def line(self, mailbox: Mailbox) -> Line:
        return self.lines.get(mailbox.id) or self.lines.setdefault(mailbox.id, Line(mailbox.id))

    def mailbox(self, line: Line) -> Mailbox:
        return self._directory.mailboxes[line.id]

    def is_open(self, line: Line) -> bool:
        return self.lines.get(line.id) is line

    def _mailbox_changed(self, before: Mailbox | None, mailbox: Mailbox) -> None:
        moved = before is not None and before.pid != mailbox.pid
        if (mailbox.ended or moved) and mailbox.id in self.lines:
            del self.lines[mailbox.id]
            self.node.changed(("line", mailbox.id))

    # Showing

    def offer(
        self, line: Line, *, mail: bool = True, at_most: int = ENTRIES_AT_ONCE
    ) -> Offer | None:
        """The notes and the mail that are due to be shown, held back from other routes."""
        if line.offer:
            return None
        notes = list(line.notes)
        words = "\n".join(line.notes.values()).encode()[:NOTES_BYTES]
        entries = self._unshown(line, at_most) if mail else []
        if not entries and not notes:
            return None
        text, count = self.framed(entries, framing.CONTEXT_BYTES - len(words))
        text = "\n".join(filter(None, [words.decode(errors="ignore"), text]))
        line.offer = offer = Offer(self.node.world.ulid(), text, entries[:count], notes)
        self._offers[offer.token] = (line, offer)
        loop = asyncio.get_running_loop()
        loop.call_later(OFFER_S, self.withdraw, line, offer)
        loop.call_later(20 * OFFER_S, self._offers.pop, offer.token, None)
        return offer

    def framed(
        self, entries: list[InboxEntry], limit: int = framing.CONTEXT_BYTES
    ) -> tuple[str, int]:
        messages = (entry.sent.envelope for entry in entries)
        return framing.frame(((self._mail.label(each.from_), each) for each in messages), limit)

    def _unshown(self, line: Line, limit: int) -> list[InboxEntry]:
        """What a session is woken for comes before what merely waits, such as a room's chatter."""
        entries = self._inboxes.waiting(line.id, unshown=True, limit=limit)
        if all(entry.wakes for entry in entries):
            return entries
        waking = self._inboxes.waiting(line.id, unshown=True, waking=True, limit=limit)
        return [*waking, *(entry for entry in entries if not entry.wakes)][:limit]

    def confirm(self, token: str) -> None:
        """The harness has taken an offer's text. A late receipt is as true as a prompt one."""
        if token in self._offers:
            line, offer = self._offers.pop(token)
            self._inboxes.mark_shown(line.id, offer.entries)
            for subject in offer.notes:
                if line.notes.get(subject, "")[:200] in offer.text:
                    line.notes.pop(subject, None)
            self.withdraw(line, offer)

    def withdraw(self, line: Line, offer: Offer) -> None:
        if line.offer is offer:
            line.offer = None
            self.node.wake(("line", line.id))

    def saw_in_prompt(self, line: Line, prompt: str) -> None:
        """A push has no receipt, but a prompt that holds its text is one."""
        for msg_id in framing.framed_ids(prompt):
            if line.offer and msg_id in framing.framed_ids(line.offer.text):
                self.confirm(line.offer.token)
            found = [local_id for local_id, _ in self._inboxes.find(msg_id)]
            self._inboxes.mark_shown(line.id, self._mail.entries_among(self.mailbox(line), found))

    def unread(self, mailbox: Mailbox) -> int:
        return self._inboxes.count(mailbox.id, unshown=True, at_most=ENTRIES_AT_ONCE)

    # Waking

    def set_busy(self, line: Line, busy: bool) -> None:
        if line.busy is not busy:
            line.busy, line.obstacle = busy, None
            line.turns += 1
            self.changed(line)

    def obstruct(self, line: Line, obstacle: str | None) -> None:
        line.obstacle = obstacle
        self.changed(line)

    def changed(self, line: Line) -> None:
        """Tell the roster, and whoever waits on the line."""
        self.node.wake(("line", line.id))
        if self.is_open(line):
            routed = line.has_route and not line.headless
            obstacle = line.obstacle if routed else None
            if routed and line.wakes >= self._budget:
                obstacle = f"wake budget spent: {line.wakes} wakes since its user last typed"
            self._liveness.report(
                self.mailbox(line),
                activity=None if line.busy is None else "busy" if line.busy else "idle",
                wakeable=routed and not obstacle,
                obstacle=obstacle,
            )

    def due(self, line: Line) -> list[InboxEntry]:
        """Mail that would justify starting a turn now."""
        if line.offer or line.headless or not self.is_open(line):
            return []
        waiting = partial(self._inboxes.waiting, line.id, unshown=True, waking=True)
        if line.wakes < self._budget:
            return waiting(limit=1)
        # The budget ends talk among agents. A person at a shell still gets through.
        while self._budget and (page := waiting(after=line.only_agents_until)):
            if by_people := [each for each in page if each.sent.sender.endswith(f".{OPERATOR}")]:
                return by_people
            line.only_agents_until = page[-1].local_id
        return []

    def spend_wake(self, line: Line) -> None:
        line.wakes += 1
        self.changed(line)

    async def wait(self, line: Line, check: Callable[[], T], timeout_s: float | None = None) -> T:
        return await self.node.wait_for([("inbox", line.id), ("line", line.id)], check, timeout_s)

    async def gather(self, line: Line) -> None:
        counted = None
        for _ in range(round(LONGEST_GATHER_S / QUIET_S)):
            if counted == (counted := self._inboxes.count(line.id, unshown=True)):
                return
            await asyncio.sleep(QUIET_S)

    def _warn_sender(self, recipient: Mailbox) -> str | None:
        pulse = self._liveness.pulse(recipient)
        if not pulse or pulse.wakeable is not False or pulse.activity != "idle":
            return None
        why = f" ({pulse.obstacle})" if pulse.obstacle else ""
        label = self._directory.label(recipient)
        return f"{label} is idle and can't be woken{why}. It will read this at its next turn."
