"""The FTS5 index: a file beside the database that can be deleted at any time and made again.

Every method blocks, and belongs on the indexer's thread.
"""

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, json

from swb.features.search import words
from swb.features.search.snippets import Snippet, Snippets
from swb.protocol.limits import HOUR_MS

# Raise it when the tables or the handling of words change.
FORMAT = 6
SHRINK_PAGES = 500

_TABLES = f"""
    CREATE VIRTUAL TABLE entries USING fts5 (
        title, body,
        facets,              -- a token for each filter that the entry passes
        at_ms UNINDEXED, details UNINDEXED,
        original UNINDEXED,  -- the body as it was written, if that differs
        columnsize = 0, tokenize = "{words.TOKENIZER}"
    );
    -- Documents' and tasks' titles again: this table is small, so even a common word is quick.
    CREATE VIRTUAL TABLE titles USING fts5 (
        title, facets, columnsize = 0, tokenize = "{words.TOKENIZER}"
    );
    CREATE TABLE topics (topic TEXT PRIMARY KEY, entry INTEGER NOT NULL) WITHOUT ROWID;
    -- Lets a search for recent entries stop early, though clocks and arrivals are out of order.
    CREATE TABLE hours (hour INTEGER PRIMARY KEY, first_entry INTEGER NOT NULL);
    CREATE TABLE progress (position BLOB NOT NULL, last_entry INTEGER NOT NULL);
    INSERT INTO progress VALUES ('{{"format": {FORMAT}}}', 0);
"""
# Added to the rank of an entry whose title matches, which puts it ahead of all others.
_TITLE_RANK = 2**48
_BY_TITLE = f"""
    SELECT titles.rowid + {_TITLE_RANK}, details, body, original
    FROM titles (:in_title) CROSS JOIN entries ON entries.rowid = titles.rowid
    WHERE titles.rowid >= :first AND titles.rowid < :below - {_TITLE_RANK} AND at_ms >= :since_ms
    ORDER BY titles.rowid DESC LIMIT :limit
"""
_BY_ANY_TEXT = """
    SELECT rowid, details, body, original
    FROM entries (:anywhere)
    WHERE rowid >= :first AND rowid < :below AND at_ms >= :since_ms
        AND +rowid NOT IN (SELECT rowid FROM titles (:in_title))
    ORDER BY rowid DESC LIMIT :limit
"""


class Position(Struct):
    """How far into which log the index has got."""

    local_id: int = 0
    stamp: str = ""  # Of that event. It differs in a log that was restored or refilled.
    fingerprint: str = ""
    format: int = FORMAT
    repair: str | None = None  # A repair of the log puts events below `local_id`, or takes them.


class Entry(NamedTuple):
    topic: str
    title: str
    body: str
    facets: str
    at_ms: int
    details: bytes  # What a hit shows: a `Searchable` as JSON, without its text.
    original: str | None
    boost_title: bool = False  # Whether a match of its title puts it first.


class Query(NamedTuple):
    text: str
    facets: list[list[str]]  # One of each list must be present.
    since_ms: int | None
    below_rank: int | None
    limit: int


class Found(NamedTuple):
    rank: int
    details: bytes
    snippet: Snippet


@lru_cache(4096)
def facet(name: str, value: str = "") -> str:
    # It ends in a digit, which the stemmer leaves alone.
    return blake2b(f"{name}:{value}".encode(), digest_size=6).hexdigest() + "0"


class Index:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None

    def open(self) -> Position:
        """Gives how far it had got."""
        self.close()
        db = self._db = sqlite3.connect(self._path, isolation_level=None)
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA journal_size_limit = 16777216")
        # A power cut may cost the last few batches, which the log still has.
        db.execute("PRAGMA synchronous = NORMAL")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            db.executescript(f"BEGIN; {_TABLES} COMMIT;")
        Snippets.prepare(db)
        row = db.execute("SELECT position FROM progress").fetchone()
        return json.decode(row[0], type=Position) if row else Position(format=0)

    @property
    def _opened(self) -> sqlite3.Connection:
        assert self._db, "`open` comes first"
        return self._db

    def close(self) -> None:
        if db := self._db:
            self._db = None
            db.close()

    def erase(self) -> None:
        self.close()
        for suffix in ("", "-wal", "-shm"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def interrupt(self) -> None:
        """From any thread: abandon the statement that is running."""
        with suppress(sqlite3.ProgrammingError):
            if db := self._db:
                db.interrupt()

    def update(self, topics: Sequence[str], entries: Sequence[Entry], position: Position) -> None:
        """Replace whatever the index holds for `topics` with `entries`."""
        db = self._opened
        with db:
            db.execute("BEGIN IMMEDIATE")
            among = "FROM topics WHERE topic IN (SELECT value FROM json_each(?))"
            listed = [json.encode(topics).decode()]
            for table in ("entries", "titles"):
                db.execute(f"DELETE FROM {table} WHERE rowid IN (SELECT entry {among})", listed)
            db.execute(f"DELETE {among}", listed)
            (last,) = db.execute("SELECT last_entry FROM progress").fetchone()
            numbered = list(enumerate(entries, last + 1))
            _insert(
                db,
                "INSERT INTO entries (rowid, title, body, facets, at_ms, details, original)",
                [(number, *entry[1:-1]) for number, entry in numbered],
            )
            titles = [(n, entry.title, entry.facets) for n, entry in numbered if entry.boost_title]
            _insert(db, "INSERT INTO titles (rowid, title, facets)", titles)
            _insert(db, "INSERT INTO topics", [(entry.topic, n) for n, entry in numbered])
            hours = {entry.at_ms // HOUR_MS: number for number, entry in reversed(numbered)}
            _insert(db, "INSERT OR IGNORE INTO hours", list(hours.items()))
            progress = (json.encode(position), last + len(entries))
            db.execute("UPDATE progress SET position = ?, last_entry = ?", progress)

    def size(self) -> int:
        return int(self._opened.execute("SELECT count(*) FROM topics").fetchone()[0])

    def shrink(self) -> bool:
        """Give a little of the space of deleted entries back to the disk. True once it all is."""
        db = self._opened
        before = db.total_changes
        for table in ("entries", "titles"):
            db.execute(f"INSERT INTO {table} ({table}, rank) VALUES ('merge', ?)", [-SHRINK_PAGES])
        # Each command counts as one change, and any more mean that it found work to do.
        merged = db.total_changes - before > 2
        # Unlike `execute`, this steps the pragma to its end.
        db.executescript(f"PRAGMA incremental_vacuum({2 * SHRINK_PAGES})")
        if merged or db.execute("PRAGMA freelist_count").fetchone()[0]:
            return False
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return True

    def scrub(self) -> None:
        """Rewrite the file, so that nothing is left of the entries that were deleted."""
        db = self._opened
        # Deleting an entry adds its words to the index once more, to cancel them in a merge.
        for table in ("entries", "titles"):
            db.execute(f"INSERT INTO {table} ({table}) VALUES ('optimize')")
        db.execute("VACUUM")
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def search(self, query: Query) -> list[Found]:
        """Those whose title matches, then the rest, and each newest first.

        BM25 would have to score every match, and a common word has a million.
        """
        db, since_ms = self._opened, query.since_ms or 0
        expression = words.expression(query.text)
        filters = "".join(f" AND facets: ({' OR '.join(each)})" for each in query.facets)
        first = "SELECT min(first_entry) FROM hours WHERE hour >= ?"
        values = {
            "in_title": f"title: ({expression}){filters}",
            "anywhere": f"{{title body}}: ({expression}){filters}",
            "first": db.execute(first, (since_ms // HOUR_MS,)).fetchone()[0] or 2 * _TITLE_RANK,
            "below": query.below_rank or 2 * _TITLE_RANK,
            "since_ms": since_ms,
        }
        found: list[Found] = []
        snippets = Snippets(db, query.text)
        for select in (_BY_TITLE, _BY_ANY_TEXT):
            rows = db.execute(select, values | {"limit": query.limit - len(found)})
            found += [Found(rank, details, snippets.of(*texts)) for rank, details, *texts in rows]
        return found


def _insert(db: sqlite3.Connection, statement: str, rows: Sequence[Sequence[object]]) -> None:
    # One statement, because `executemany` would take the GIL from the event loop for every row.
    if rows:
        row = f"({','.join('?' * len(rows[0]))})"
        db.execute(f"{statement} VALUES {','.join([row] * len(rows))}", list(chain(*rows)))
