"""Tells senders that their mail has reached its recipient's host, a burst at a time."""

import asyncio

from swb.log.records import StreamId
from swb.node import Event, Feature, Node, Origin, folds
from swb.protocol.ids import Count, host_of
from swb.protocol.limits import KEEP_ABANDONED_DAYS

# Each note is a record that every host must verify, so under load they are spaced by this much.
GAP_MS = 50


class Arrived(Event, tag="arrival.noted"):
    """Its author holds a stream up to `seq`, so all the mail in that part has arrived."""

    stream: StreamId
    seq: Count

    @property
    def topic(self) -> str:
        return f"arrival:{self.stream}:{self.seq}"

    def gist(self) -> str:
        return ""


class Arrivals(Feature):
    schema = (
        """CREATE TABLE arrivals (
            stream TEXT, host TEXT, seq INTEGER, PRIMARY KEY (stream, host, seq)
        ) WITHOUT ROWID""",
    )

    def setup(self, node: Node) -> None:
        self._next_note_ms = 0.0
        self._held_back = False

    def reload(self) -> None:
        self._due: dict[str, None] = {}
        self._may_have_lost_notes = True

    def has_arrived(self, origin: Origin, host: str) -> bool:
        return self._is_noted(origin.stream, host, origin.seq)

    def note_soon(self, stream: str) -> None:
        """From a fold: a stream has brought mail for this host, so log an `Arrived` for it."""
        self._due[stream] = None

    def settle(self) -> None:
        if self._may_have_lost_notes:
            self._may_have_lost_notes = False
            self._find_lost_notes()
        if not self._due:
            return
        now_ms = self.node.world.steady_ms()
        if now_ms >= self._next_note_ms:
            self._next_note_ms = now_ms + GAP_MS
            while self._due:
                stream, _ = self._due.popitem()
                self.node.emit(Arrived(stream, self.node.log.heads[stream]))
        elif not self._held_back:
            self._held_back = True
            self.node.spawn(self._settle_later())

    async def _settle_later(self) -> None:
        await asyncio.sleep(GAP_MS / 1000)
        self._held_back = False
        if self._due:
            await self.node.write(lambda: None)

    def _find_lost_notes(self) -> None:
        """A crash may have lost notes that were held back. One too many does no harm."""
        (oldest,) = self.db.execute(
            "SELECT min(local_id) FROM local_inbox WHERE NOT shown"
        ).fetchone()
        for stream, seq in self.node.log.heads.items() if oldest else ():
            if (
                host_of(stream) != self.node.host
                and self.node.log.last_id_of(stream) >= oldest
                and not self._is_noted(stream, self.node.host, seq)
            ):
                self.note_soon(stream)

    def _is_noted(self, stream: str, host: str, seq: int) -> bool:
        query = "SELECT 1 FROM arrivals WHERE stream = ? AND host = ? AND seq >= ?"
        return bool(self.db.execute(query, (stream, host, seq)).fetchone())

    @folds
    def _arrived(self, event: Arrived, origin: Origin) -> None:
        row = (event.stream, origin.host, event.seq)
        self.db.execute("INSERT OR IGNORE INTO arrivals VALUES (?, ?, ?)", row)

    def kept_days(self, topic: str) -> int | None:
        return KEEP_ABANDONED_DAYS

    def forget(self, topic: str) -> None:
        _, stream, seq = topic.split(":")
        self.db.execute("DELETE FROM arrivals WHERE stream = ? AND seq = ?", (stream, int(seq)))
