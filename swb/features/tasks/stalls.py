"""Tells someone alive, once, about open work that has been unable to go on for a while.

Only time that this host was awake counts. The timers, and what was told, outlast a restart.
"""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import ClassVar, NamedTuple

from swb.features.mail import Mail
from swb.features.sessions import OPERATOR, Directory, Mailbox
from swb.node import Feature, Node
from swb.protocol.text import first_few, one_line

LOOK_EVERY_MS = 10_000
SAVE_EVERY_MS = 120_000  # The most that a restart takes off a timer.
AT_ONCE = 500
MAX_LINES = MAX_NAMES = 20
READ_NO_NOTICES = ("worker", "gateway")  # Harnesses. The second is the A2A server's.


class Stall(NamedTuple):
    kind: str  # Each kind is told once.
    after_ms: int
    why: str
    remedy: str

    @property
    def text(self) -> str:
        return f"{self.why}. {self.remedy}"


class OpenWork(NamedTuple):
    state: str  # Its id, with whatever changes when it makes progress.
    name: str
    title: str
    owner: str  # A mailbox.
    stall: Stall | None
    topic: str = ""  # Of its title, if that can be redacted.


class StallWatch(Feature):
    noun: ClassVar[str]

    def open_work(self) -> Iterator[OpenWork]:
        """All that this host answers for. Writes may happen between two items."""
        raise NotImplementedError

    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._looked_ms: float | None = None
        self._unsaved_ms = 0.0

    async def start(self) -> None:
        # By state and kind.
        saved = self.node.log.local(f"stalled:{self.noun}", dict[str, dict[str, float]])
        self._stalled_ms = saved or {}

    def reload(self) -> None:
        # By state: the kinds that were told.
        self._told = self.node.log.local(f"told:{self.noun}", dict[str, list[str]]) or {}

    def note_told(self, state: str, kind: str) -> None:
        """Inside a write: its owner has heard of a stall in some other way."""
        self._told.setdefault(state, []).extend([kind, f"{kind}:{OPERATOR}"])
        self.node.log.set_local(f"told:{self.noun}", self._told)

    async def tick(self) -> None:
        now_ms = self.node.awake_ms()
        passed_ms = now_ms - (self._looked_ms or 0)
        if self._looked_ms is not None and passed_ms < LOOK_EVERY_MS:
            return
        self._looked_ms = now_ms
        closed = {*self._told, *self._stalled_ms}
        due, is_counting = [], False
        for count, work in enumerate(self.open_work(), 1):
            closed.discard(work.state)
            if stall := work.stall:
                times = self._stalled_ms.setdefault(work.state, {})
                times[stall.kind] = times[stall.kind] + passed_ms if stall.kind in times else 0
                if times[stall.kind] < stall.after_ms:
                    is_counting = True
                elif self._untold(work, stall):
                    due.append((work, stall))
            if count % AT_ONCE == 0:
                await asyncio.sleep(0)
        for state in closed:
            self._stalled_ms.pop(state, None)
        if due:
            self.node.write_soon(partial(self._tell, due, closed))
        # Not once all have run out, so that an idle host writes nothing.
        self._unsaved_ms += passed_ms if is_counting else 0
        if due or self._unsaved_ms >= SAVE_EVERY_MS:
            self._unsaved_ms = 0
            save = partial(self.node.log.set_local, f"stalled:{self.noun}", self._stalled_ms)
            self.node.write_soon(save)

    def _untold(self, work: OpenWork, stall: Stall) -> tuple[Mailbox, str] | None:
        """Whom to tell, and the mark of having done so. None if it has been done.

        If a session ends after it was told and has no successor, the operator is told too.
        """
        reader = self._reader(work.owner)
        mark = f"{stall.kind}:{OPERATOR}" if reader.is_operator else stall.kind
        return None if mark in self._told.get(work.state, ()) else (reader, mark)

    def _reader(self, owner: str) -> Mailbox:
        mailboxes = self._directory.mailboxes
        reader = self._directory.last_successor(mailboxes[owner]) if owner in mailboxes else None
        if reader and not self._directory.is_gone(reader) and reader.harness not in READ_NO_NOTICES:
            return reader
        return self._directory.operator

    def _tell(self, due: list[tuple[OpenWork, Stall]], closed: set[str]) -> None:
        news: dict[str, dict[str, list[OpenWork]]] = {}
        for work, stall in due:
            if untold := self._untold(work, stall):
                reader, mark = untold
                news.setdefault(reader.id, {}).setdefault(stall.text, []).append(work)
                self._told.setdefault(work.state, []).append(mark)
        self._told = {state: marks for state, marks in self._told.items() if state not in closed}
        self.node.log.set_local(f"told:{self.noun}", self._told)
        for mailbox_id, by_text in news.items():
            lines = [f"{self._names(group)}: {text}" for text, group in by_text.items()]
            if len(lines) > MAX_LINES:
                lines[MAX_LINES:] = [f"… and {len(lines) - MAX_LINES} more like these."]
            # A group of several is named by ids alone, and its reason may come from the first.
            firsts = [group[0] for group in by_text.values()][:MAX_LINES]
            quotes = [work.topic for work in firsts if work.topic]
            reader = self._directory.mailboxes[mailbox_id]
            self.node.feature(Mail).notify(reader, "\n".join(lines), quotes=quotes)

    def _names(self, group: list[OpenWork]) -> str:
        if len(group) == 1:
            return f"{self.noun} {group[0].name} ({one_line(group[0].title, 80)})"
        return f"{self.noun}s {first_few([work.name for work in group], MAX_NAMES)}"
