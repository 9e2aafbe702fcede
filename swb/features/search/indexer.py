"""Keeps the index in step with the log, without holding up a commit or the event loop.

The loop reads the log in short slices, and a thread does all the SQL of the index.
"""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec import json

from swb.features.search import words
from swb.features.search.index import Entry, Found, Index, Position, Query, facet
from swb.features.sessions.projects import short_name
from swb.log.database import REPAIR, explained, is_corruption
from swb.log.projection import decoder_of
from swb.node import Event, Feature, Node, Searchable
from swb.protocol.errors import SwbError

T = TypeVar("T")

# The loop gets a turn after this many events or characters, which take about half a millisecond.
SLICE_EVENTS = 24
SLICE_CHARACTERS = 8192
# One transaction of the index ends at either of these.
BATCH_TOPICS = 1000
BATCH_CHARACTERS = 2_000_000
PRUNED_AT_ONCE = 200
# Indexing waits for a burst to end, but lets no more than a few seconds' work pile up.
BUSY_EVENTS_PER_TICK = 500
MAX_BACKLOG_EVENTS = 100_000
RETRY_MS = 60_000
_UNSCRUBBED = "unscrubbed"  # A local value: how many redactions the file may still hold text of.


class _Batch:
    def __init__(self) -> None:
        self.entries: dict[str, Entry | None] = {}
        self.characters = 0

    def is_full(self) -> bool:
        return len(self.entries) >= BATCH_TOPICS or self.characters >= BATCH_CHARACTERS

    async def add(self, topic: str, item: Searchable | None) -> None:
        if item is None:
            self.entries[topic] = None
            return
        originals, parts = [], []
        for start in range(0, len(item.body), SLICE_CHARACTERS):
            originals.append(words.cleaned(item.body[start : start + SLICE_CHARACTERS]))
            parts.append(words.indexed(originals[-1]))
            slices = self.characters // SLICE_CHARACTERS
            self.characters += len(originals[-1])
            if self.characters // SLICE_CHARACTERS > slices:
                await asyncio.sleep(0)
        self.entries[topic] = Entry(
            topic,
            words.indexed(words.cleaned(item.heading)),
            "".join(parts),
            _facets(item),
            item.at_ms,
            json.encode(item._replace(authors=[], heading="", body="", readers=())),
            None if parts == originals else "".join(originals),
            boost_title=item.boost_heading,
        )


def _facets(item: Searchable) -> str:
    found = [facet("kind", item.kind), *(facet("by", author) for author in item.authors)]
    found += (facet("for", reader) for reader in item.readers)
    if name := short_name(item.project):
        found += (facet("project", name), facet("project", item.project.lower()))
    if item.room_id:
        found.append(facet("room", item.room_id))
    return " ".join(found)


class Indexer(Feature):
    # Pruned topics, until they have left the index. They are noted in the pruning's transaction.
    schema = ("CREATE TABLE local_pruned (id INTEGER PRIMARY KEY, topic TEXT NOT NULL)",)

    def setup(self, node: Node) -> None:
        self._index = Index(node.settings.database.with_suffix(".search"))
        self._thread = ThreadPoolExecutor(1, "search")
        self._read_id: int | None = None  # The last event dealt with. None while it isn't open.
        self._repair: str | None = None  # The log's, when the index was opened.
        self._shrink_due = False
        self._wanted = asyncio.Event()
        self._failure: Exception | None = None
        self._retry_at_ms = 0.0
        self._newest_id_at_tick = 0
        self._pruned = 0  # Topics dropped since the file was last shrunk.

    def reload(self) -> None:
        events = {kind: each for each in self.node.features for kind in each.search_events}
        self._sources = {kind.kind().partition(".")[0]: each for kind, each in events.items()}
        self._decode = decoder_of(tuple(events))

    async def start(self) -> None:
        self.node.spawn(self._follow_forever())

    async def tick(self) -> None:
        newest_id = self.node.log.newest_id()
        is_quiet = newest_id - self._newest_id_at_tick < BUSY_EVENTS_PER_TICK
        self._newest_id_at_tick = newest_id
        is_due = is_quiet or newest_id - (self._read_id or 0) > MAX_BACKLOG_EVENTS
        may_try = self.node.world.steady_ms() >= self._retry_at_ms
        if may_try and (self.is_erasing() or (is_due and not self._has_reached(newest_id))):
            self._wanted.set()

    async def search(self, query: Query, timeout_s: float) -> tuple[list[Found], float]:
        """The hits, and the share of the log that was searched: all, unless time ran out."""
        for _ in range(2):
            share = await self._catch_up(timeout_s)
            with suppress(_Damaged):
                return await self._run(partial(self._index.search, query)), share
        raise SwbError("The search index is damaged again after rebuilding. Check the disk.")

    async def _catch_up(self, timeout_s: float) -> float:
        goal_id = self.node.log.newest_id()
        if not self._has_reached(goal_id):
            self._failure = None
            self._wanted.set()
            await self.node.wait_for(
                ["indexed"], lambda: self._failure or self._has_reached(goal_id), timeout_s
            )
            if self._failure:
                raise self._failure
        return min(1, ((self._read_id or 0) + 1) / (goal_id + 1))

    def _has_reached(self, local_id: int) -> bool:
        return (
            self._read_id is not None
            and self._read_id >= local_id
            and self._repair == self.node.log.local(REPAIR, str)
            and not self.db.execute("SELECT 1 FROM local_pruned LIMIT 1").fetchone()
        )

    # Following the log

    async def _follow_forever(self) -> None:
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                try:
                    await self._follow(self.node.log.newest_id())
                except _Damaged:
                    self._wanted.set()
                except Exception as error:
                    self._failure = error
                    self._retry_at_ms = self.node.world.steady_ms() + RETRY_MS
                    self.node.report(error)
                    self.node.wake("indexed")
        finally:
            self._index.interrupt()
            self._thread.submit(self._index.close)
            self._thread.shutdown()

    async def _follow(self, goal_id: int) -> None:
        if self._read_id is None:
            await self._open()
        while self._read_id is not None and not self._has_reached(goal_id):
            if self._repair == self.node.log.local(REPAIR, str):
                await self._index_batch(self._read_id, goal_id)
            else:
                await self._open()
            self.node.wake("indexed")
        self.node.wake("indexed")
        if self._shrink_due:
            await self._shrink()
        # Only once those topics have left the index.
        if (count := self.node.log.local(_UNSCRUBBED, int)) and self._has_reached(0):
            await self._run(self._index.scrub)
            await self.node.write(partial(self._note_scrubbed, count))

    def _note_scrubbed(self, count: int) -> None:
        log = self.node.log
        log.set_local(_UNSCRUBBED, (log.local(_UNSCRUBBED, int) or count) - count or None)
        self.node.changed("erased")

    async def _shrink(self) -> None:
        # It rewrites all the lists of words, which is worth it only after a large pruning.
        if self._read_id is not None and self._pruned * 4 > await self._run(self._index.size):
            while not await self._run(self._index.shrink):
                if self._wanted.is_set() or self._read_id is None:
                    return  # Indexing comes first. Shrinking resumes afterwards.
            self._pruned = 0
        self._shrink_due = False

    async def _open(self) -> None:
        self._read_id, self._repair = None, self.node.log.local(REPAIR, str)
        held = await self._run(self._index.open)
        if (
            held.repair != self._repair
            or held.local_id > self.node.log.newest_id()
            or held != self._position(held.local_id)
        ):
            await self._run(self._index.erase)
            held = await self._run(self._index.open)
        self._read_id = held.local_id

    def _position(self, local_id: int) -> Position:
        if not local_id:
            return Position()
        # A refold empties `local_pruned`, so an index from before one can't be trusted.
        log = self.node.log
        stamp, fingerprint = log.origin(local_id).stamp, log.projections.fingerprint()
        return Position(local_id, stamp, fingerprint, repair=self._repair)

    async def _index_batch(self, read_id: int, goal_id: int) -> None:
        batch = _Batch()
        pruned = self.db.execute(
            "SELECT id, topic FROM local_pruned ORDER BY id LIMIT ?", (PRUNED_AT_ONCE,)
        ).fetchall()
        for _, topic in pruned:
            await batch.add(topic, self._read(topic, None))
        while read_id < goal_id and not batch.is_full():
            read_id = await self._read_slice(batch, read_id, goal_id)
            await asyncio.sleep(0)
        if self._read_id is None:
            return  # Meanwhile a search found the index damaged.
        if batch.entries:
            entries = [entry for entry in batch.entries.values() if entry]
            position = self._position(read_id)
            await self._run(partial(self._index.update, list(batch.entries), entries, position))
        if self._read_id is not None:
            self._read_id = read_id
        if pruned:
            self._pruned += len(pruned)
            self._shrink_due = True
            done = "DELETE FROM local_pruned WHERE id <= ?"
            await self.node.write(lambda: self.db.execute(done, pruned[-1][:1]).rowcount)

    async def _read_slice(self, batch: _Batch, read_id: int, goal_id: int) -> int:
        """Add what the next few events touch. Gives the last one's id."""
        rows = self.node.log.bodies_after(read_id, SLICE_EVENTS)
        for local_id, body in rows:
            if local_id > goal_id:
                return goal_id
            if (event := self._decode(body)) and event.topic not in batch.entries:
                await batch.add(event.topic, self._read(event.topic, event))
            if batch.is_full():
                return local_id
        return rows[-1][0] if rows else goal_id

    def _read(self, topic: str, event: Event | None) -> Searchable | None:
        source = self._sources[topic.partition(":")[0]]
        try:
            return source.searchable(topic, event)
        except Exception as error:
            self.node.report_bug(f"{type(source).__name__}.searchable", error)
            return None

    async def _run(self, work: Callable[[], T]) -> T:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._thread)
        try:
            return await in_thread(work)
        except sqlite3.DatabaseError as error:
            if not is_corruption(error):
                raise explained(error) from None
        # It must not pass for corruption of the log, which stops the host.
        self._read_id = None
        await in_thread(self._index.erase)
        raise _Damaged

    def pruned(self, topic: str) -> None:
        if topic.partition(":")[0] in self._sources:
            self.db.execute("INSERT INTO local_pruned (topic) VALUES (?)", (topic,))

    def blanked(self, topics: Sequence[str]) -> None:
        for topic in topics:
            self.pruned(topic)
        self.node.log.set_local(_UNSCRUBBED, (self.node.log.local(_UNSCRUBBED, int) or 0) + 1)

    def is_erasing(self) -> bool:
        return bool(self.node.log.local(_UNSCRUBBED, int))


class _Damaged(Exception):
    """The index was corrupt, and has been erased."""
