"""Builds a new database from all that is readable in a damaged one.

Only the log's own tables are read, as the next start folds the others again. An event is kept if
its record is well signed and names its hash. The indexes say which rows there were, which tells a
lost row from a pruned one. See losses.py for what becomes of the lost ones.
"""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, pairwise
from pathlib import Path
from types import NoneType
from typing import Any

from msgspec import Struct, json

from swb.log import database, records
from swb.log.database import MISSING, REPAIR
from swb.log.keys import Purpose, host_id, is_signed
from swb.log.losses import LOSS, Loss
from swb.log.pages import Pages, Row
from swb.log.records import Header, Heads, PublicKey
from swb.log.store import NO_LIMIT
from swb.protocol.errors import PeerFault
from swb.protocol.ids import host_of

_RECORDS_INDEX = "sqlite_autoindex_records_1"
# The types that each row starts with. A column that is the rowid is stored as a null after it.
_SHAPES: dict[str, tuple[Any, ...]] = {
    "sqlite_master": (int, str, str, str, int),
    "records": (int, NoneType, str, int, int, bytes, bytes, int, int),
    _RECORDS_INDEX: (str, int, int),
    "events": (int, NoneType, str | None, bytes),
    "events_by_topic": (str | None, int),
    "streams": (str, int, int),
    "awaited": (str, int, int),
    "local": (str, bytes),
}


class _NamesKey(Struct):
    key: PublicKey


def salvage(damaged: Path, target: Path, kept_in: str, own_key: bytes | None) -> int:
    """Write a new database at `target`. Gives the number of records in it."""
    wal = Path(f"{damaged}-wal")
    with damaged.open("rb") as file, closing(database.open_writer(target)) as db:
        source = _Source(Pages(file, wal.read_bytes() if wal.exists() else b""), db)
        db.execute("PRAGMA journal_mode = DELETE")  # One file, which can be renamed.
        db.execute("BEGIN")
        _Salvage(source, db).run(kept_in, {host_id(own_key): own_key} if own_key else {})
        db.commit()
        return int(db.execute("SELECT count(*) FROM records").fetchone()[0])


class _Source:
    """The damaged file's tables and indexes, by name."""

    def __init__(self, pages: Pages, fresh: sqlite3.Connection) -> None:
        self._pages = pages
        # The log's tables are made first and never move, so a new database has the same roots.
        self._roots: dict[str, int] = dict(
            fresh.execute("SELECT name, rootpage FROM sqlite_master")
        )
        self._roots["sqlite_master"] = 1
        self._roots |= {row[2]: row[4] for row in self.rows("sqlite_master")}

    def rows(self, name: str) -> Iterator[Row]:
        for row in self._pages.rows(self._roots[name]):
            if _fits(row, name):
                yield row
            else:
                self.note_damage(name)

    def strays(self, name: str) -> Iterator[Row]:
        """After `rows`: if they were not all, whatever looks like one anywhere in the file."""
        if not self.is_whole(name):
            yield from (row for row in self._pages.all_rows() if _fits(row, name))

    def note_damage(self, name: str) -> None:
        self._pages.damaged_roots.add(self._roots[name])

    def is_whole(self, name: str) -> bool:
        return self._roots[name] not in self._pages.damaged_roots


def _fits(row: Row, name: str) -> bool:
    return len(row) >= len(_SHAPES[name]) and all(map(isinstance, row, _SHAPES[name]))


class _Salvage:
    def __init__(self, source: _Source, db: sqlite3.Connection) -> None:
        self._source, self._db = source, db
        self._event_ids = {row[1] for row in source.rows("events_by_topic")}  # Readable or not.
        # By stream and number: the id of each record that there was, readable or not.
        self._record_ids = {(stream, seq): n for stream, seq, n, *_ in source.rows(_RECORDS_INDEX)}
        self._floors: Heads = {row[0]: row[1] for row in source.rows("streams")}
        self._awaited: defaultdict[tuple[str, int], set[int]] = defaultdict(set)
        for stream, seq, position, *_ in source.rows("awaited"):
            self._awaited[stream, seq].add(position)
        self._kept: dict[tuple[str, int], int] = {}  # The same, for the records that were copied.
        self._missing: dict[tuple[str, int], int | None] = {}
        self._pruned: Heads = {}  # The highest record that was seen to be pruned.
        self._followed: Heads = {}

    def run(self, kept_in: str, keys: dict[str, bytes]) -> None:
        local = self._read_local()
        keys = keys | self._copy_events()
        self._knows_events = any(map(self._source.is_whole, ("events", "events_by_topic")))
        self._copy_records(keys)
        self._knows_records = any(map(self._source.is_whole, ("records", _RECORDS_INDEX)))
        self._find_missing_records(json.decode(local.get(MISSING, b"[]")))
        self._write_streams()

        loss = json.decode(local.get(LOSS, b"{}"), type=Loss)
        loss.kept_in = kept_in
        loss.uncounted |= not self._knows_records
        loss.local_values |= not self._source.is_whole("local")
        if self._missing or not self._knows_records or not self._source.is_whole("local"):
            database.mark_restored(self._db)
        local.pop("fingerprint", None)
        local[LOSS], local[REPAIR] = json.encode(loss), json.encode(os.urandom(8).hex())
        local[MISSING] = json.encode([(*place, n) for place, n in sorted(self._missing.items())])
        self._db.executemany("REPLACE INTO local VALUES (?, ?)", local.items())

    def _read_local(self) -> dict[str, bytes]:
        local = {}
        for key, value, *_ in self._source.rows("local"):
            try:
                json.decode(value)
                local[key] = value
            except ValueError:
                self._source.note_damage("local")
        return local

    def _copy_events(self) -> dict[str, bytes]:
        """Copy them unchecked. Gives the keys that they name, each of which proves its host id."""
        keys = {}
        strays = (row for row in self._source.strays("events") if row[3].startswith(b'{"kind":'))
        for local_id, _, topic, body, *_ in chain(self._source.rows("events"), strays):
            self._db.execute(
                "INSERT OR IGNORE INTO events VALUES (?, ?, ?)", (local_id, topic, body)
            )
            if topic == "host:":
                with suppress(ValueError):
                    key = json.decode(body, type=_NamesKey).key
                    keys[host_id(key)] = key
        # A stray that a whole index doesn't list is a pruned event, on a page that is now free.
        if not self._source.is_whole("events_by_topic"):
            self._event_ids.update(n for (n,) in self._db.execute("SELECT id FROM events"))
        return keys

    def _copy_records(self, keys: dict[str, bytes]) -> None:
        columns = [row[1] for row in self._db.execute("PRAGMA table_info(records)")]
        good_ids: set[int] = set()
        for first_id, _, *row in chain(
            self._source.rows("records"), self._source.strays("records")
        ):
            place = (row[0], row[1])
            is_stale = self._source.is_whole(_RECORDS_INDEX) and place not in self._record_ids
            if place in self._kept or is_stale:
                continue
            if (header := _verified(row, keys)) is None:
                self._source.note_damage("records")
                continue
            values = [first_id, *row][: len(columns)]  # An older format has fewer.
            self._db.execute(
                f"INSERT INTO records ({', '.join(columns[: len(values)])}) "
                f"VALUES ({', '.join('?' * len(values))})",
                values,
            )
            self._kept[place] = self._record_ids[place] = first_id
            good_ids.update(self._check_events(header, first_id))
            for stream, seq in header.follows.items():
                if host_of(stream) == host_of(header.stream):
                    self._followed[stream] = max(self._followed.get(stream, 0), seq)
        copied = self._db.execute("SELECT id FROM events").fetchall()
        self._db.executemany(
            "DELETE FROM events WHERE id = ?", [row for row in copied if row[0] not in good_ids]
        )

    def _check_events(self, header: Header, first_id: int) -> Iterator[int]:
        """Gives the ids of a record's good events, and notes why each other one is absent."""
        query = "SELECT id, body FROM events WHERE id >= ? AND id < ?"
        bodies = dict(self._db.execute(query, (first_id, first_id + header.size)))
        place = (header.stream, header.seq)
        for position, local_id in enumerate(range(first_id, first_id + header.size)):
            is_listed = local_id in self._event_ids
            if is_listed and header.names(position, bodies.get(local_id, b"")):
                yield local_id
            elif (
                is_listed
                or position in self._awaited.get(place, ())
                or not self._knows_events
                or self._is_above_floor(*place)
            ):
                self._note_missing(place, [position], None)
            else:
                self._note_pruned(*place)

    def _find_missing_records(self, earlier: list[tuple[str, int, int | None]]) -> None:
        """`earlier` was still missing from a salvage before this one."""
        earlier_ids = {(stream, seq): first_id for stream, seq, first_id in earlier}
        self._tops = dict(self._followed)  # The last record that each stream is known to have.
        for stream, seq in chain(self._record_ids, earlier_ids):
            self._tops[stream] = max(self._tops.get(stream, 0), seq)
        last_id = max(self._kept.values(), default=0)
        end_id = max([last_id, *self._event_ids, *self._record_ids.values()]) + 1
        ends = dict(pairwise([*sorted(self._record_ids.values()), end_id]))
        for stream, top in self._tops.items():
            for place in ((stream, seq) for seq in range(1, top + 1)):
                if place in self._kept:
                    continue
                first_id = self._record_ids.get(place)
                ids = range(first_id, ends[first_id]) if first_id else ()
                positions = [n for n, each in enumerate(ids) if each in self._event_ids]
                # Its old id keeps mail in order, but new records take the ids after the last.
                old_id = first_id or earlier_ids.get(place)
                old_id = old_id if old_id and old_id < last_id else None
                if not (self._knows_records and self._knows_events):
                    # Nothing says what survived pruning here, so all of it is asked for.
                    self._floors[stream] = min(self._floors.get(stream, NO_LIMIT), place[1] - 1)
                    self._note_missing(place, [0], old_id)
                elif positions or place in self._awaited or self._is_above_floor(*place):
                    self._note_missing(place, positions or self._awaited[place] or [0], old_id)
                else:
                    self._note_pruned(*place)

    def _is_above_floor(self, stream: str, seq: int) -> bool:
        return seq > self._floors.get(stream, 0 if self._source.is_whole("streams") else NO_LIMIT)

    def _note_missing(
        self, place: tuple[str, int], positions: Iterable[int], first_id: int | None
    ) -> None:
        self._awaited[place].update(positions)
        self._missing[place] = first_id

    def _note_pruned(self, stream: str, seq: int) -> None:
        self._pruned[stream] = max(self._pruned.get(stream, 0), seq)

    def _write_streams(self) -> None:
        for stream, seq in self._awaited.keys() - self._missing.keys():
            self._note_pruned(stream, seq)  # Only what survives below a floor is awaited.
        for stream in sorted({*self._tops, *self._floors, *self._pruned}):
            floor = self._floors.get(stream, self._pruned.get(stream, 0))
            if not (self._knows_records and self._source.is_whole("awaited")):
                # What survives beyond the top is unknown, and other hosts will say it again.
                floor = min(floor, self._tops.get(stream, 0))
            row = (stream, floor, self._followed.get(stream, 0))
            self._db.execute("INSERT INTO streams VALUES (?, ?, ?)", row)
        self._db.executemany(
            "INSERT INTO awaited VALUES (?, ?, ?)",
            [(*place, n) for place, positions in self._awaited.items() for n in positions],
        )


def _verified(row: list[Any], keys: dict[str, bytes]) -> Header | None:
    stream, seq, size, encoded, signature, *_ = row
    try:
        header = records.read_header(encoded)
    except PeerFault:
        return None
    # Without its key, as when a lone host's copy is restored elsewhere, the hashes have to do.
    key = keys.get(host_of(header.stream))
    if key and not is_signed(key, Purpose.RECORD, encoded, signature):
        return None
    return header if (header.stream, header.seq, header.size) == (stream, seq, size) else None
