"""Dropping finished topics, and adopting what another host has dropped.

Pruning raises a permanent floor on each stream that lost an event. A host that needs records from
below a floor is first told which events survive there. It drops the others that it holds and
expects only the survivors, so it neither waits for a gap nor brings finished work back.
"""

from functools import cache

from msgspec import Struct

from swb.log.records import StreamId
from swb.log.store import NO_LIMIT, Log
from swb.protocol.ids import Count
from swb.protocol.limits import DAY_MS, KEEP_FINISHED_DAYS

# Events looked at in one transaction, so that pruning never holds up a hook for long.
SLICE = 200

_EVENTS_OF_STREAM = (
    "FROM records r JOIN events e ON e.id >= r.id AND e.id < r.id + r.size "
    "WHERE stream = ? AND seq <= ?"
)


class Floor(Struct, array_like=True):
    stream: StreamId
    seq: Count
    survivors: list[tuple[Count, Count]]  # The sequence number and position of each.


def prune_slice(log: Log, after_id: int) -> int | None:
    """Prune the old, finished topics of the next few events. Gives the next `after_id`, if any."""

    @cache
    def first_recent_id(days: int) -> int:
        # A record dated in the future was stored under a wrong clock, and only elapsed time tells.
        now_ms = log.world.wall_ms()
        row = log.db.execute(
            "SELECT id FROM records WHERE id >= (SELECT coalesce(max(id), 0) FROM records "
            "WHERE id <= ?) AND (stored_elapsed_ms > ? OR stored_wall_ms BETWEEN ? AND ?) LIMIT 1",
            (after_id, log.elapsed_ms() - days * DAY_MS, now_ms - days * DAY_MS, now_ms + DAY_MS),
        )
        return int((row.fetchone() or [NO_LIMIT])[0])

    if log.missing:
        return None  # A topic that lacks events may only look finished.
    log.seal()
    rows = log.db.execute(
        "SELECT id, topic FROM events WHERE id > ? AND id < ? ORDER BY id LIMIT ?",
        (after_id, first_recent_id(KEEP_FINISHED_DAYS), SLICE),
    ).fetchall()
    doomed: list[tuple[int, str | None]] = []
    for topic in dict.fromkeys(topic for _, topic in rows if topic):
        if (days := log.failures.kept_days(topic)) is not None:
            events = log.db.execute("SELECT id, topic FROM events WHERE topic = ?", (topic,))
            found = events.fetchall()
            if max(found)[0] < first_recent_id(days):
                doomed += found
    _drop(log, doomed)
    return rows[-1][0] if len(rows) == SLICE else None


def describe_floors(log: Log) -> list[Floor]:
    floors = log.db.execute("SELECT stream, floor FROM streams WHERE floor").fetchall()
    query = (
        f"SELECT seq, e.id - r.id {_EVENTS_OF_STREAM} "
        "UNION ALL SELECT seq, position FROM awaited WHERE stream = ? AND seq <= ?"
    )
    return [
        Floor(stream, seq, log.db.execute(query, (stream, seq) * 2).fetchall())
        for stream, seq in floors
    ]


def adopt_floors(log: Log, floors: list[Floor]) -> None:
    log.seal()
    doomed = []
    for floor in floors:
        survivors = set(floor.survivors)
        where = (floor.stream, floor.seq)
        held = log.db.execute(f"SELECT e.id, topic, seq, e.id - r.id {_EVENTS_OF_STREAM}", where)
        doomed += [row[:2] for row in held if row[2:] not in survivors]
        awaited = log.db.execute("SELECT * FROM awaited WHERE stream = ? AND seq <= ?", where)
        log.db.executemany(
            "DELETE FROM awaited WHERE (stream, seq, position) = (?, ?, ?)",
            [row for row in awaited if row[1:] not in survivors],
        )
        log.db.executemany(
            "INSERT OR IGNORE INTO awaited VALUES (?, ?, ?)",
            [
                (floor.stream, seq, position)
                for seq, position in survivors
                if seq <= floor.seq and _is_to_come(log, floor.stream, seq)
            ],
        )
        raise_floor(log, floor.stream, floor.seq)
    if log.missing:
        log.review_missing()
    _drop(log, doomed)


def _is_to_come(log: Log, stream: str, seq: int) -> bool:
    """Whether a record is awaited whole, with no list of its survivors yet."""
    if seq <= log.floors.get(stream, 0):
        return False
    if (stream, seq) in log.missing:
        held = "SELECT 1 FROM records WHERE (stream, seq) = (?, ?)"
        return not log.db.execute(held, (stream, seq)).fetchone()
    return seq > log.heads.get(stream, 0)


def raise_floor(log: Log, stream: str, seq: int) -> None:
    log.changes.pruned = True
    if seq > log.floors.get(stream, 0):
        log.floors[stream] = seq
        log.db.execute(
            "INSERT INTO streams (stream, floor) VALUES (?, ?) "
            "ON CONFLICT DO UPDATE SET floor = excluded.floor",
            (stream, seq),
        )


def _drop(log: Log, events: list[tuple[int, str | None]]) -> None:
    if not events:
        return
    topics = dict.fromkeys(topic for _, topic in events if topic)
    for topic in topics:
        log.failures.forget(topic)
    for local_id, _ in events:
        log.db.execute("DELETE FROM events WHERE id = ?", (local_id,))
        first_id, size, stream, seq = log.db.execute(
            "SELECT id, size, stream, seq FROM records WHERE id <= ? ORDER BY id DESC LIMIT 1",
            (local_id,),
        ).fetchone()
        raise_floor(log, stream, seq)
        # A stream keeps its first record, which orders it, and its last, which proves its head.
        if 1 < seq < log.heads[stream]:
            log.db.execute(
                "DELETE FROM records WHERE id = :id AND NOT EXISTS "
                "(SELECT 1 FROM events WHERE id >= :id AND id < :id + :size)",
                {"id": first_id, "size": size},
            )
    for topic in topics:
        # Refold what is left of the topic: events that the pruning host never saw.
        for event, origin in log.events_of(topic):
            log.failures.fold(event, origin)
    # sqlite3 steps a statement without columns only once, and each step frees one page.
    for _ in range(log.db.execute("PRAGMA freelist_count").fetchone()[0]):
        log.db.execute("PRAGMA incremental_vacuum(1)")
