"""Taking the text out of stored events. A blank keeps its event's place, stamp and other fields."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import json

from swb.log import records
from swb.log.database import rewrite_around
from swb.log.integrity import stored_header
from swb.log.projection import Event, Origin
from swb.log.records import Header, Record
from swb.protocol.errors import PeerFault

if TYPE_CHECKING:
    from swb.log.store import Log

# A local value. A host of protocol 1 takes a blank for a forgery, so it can't read such a log.
HAS_BLANKS = "has_blanks"


def blank(log: "Log", events: Iterable[tuple[Event, Origin]]) -> bool:
    """Inside a write: replace events with their blanks, and fold those. False if none had text."""
    log.seal()
    topics, local_ids = dict[str, None](), []
    for event, origin in events:
        textless = event.without_text()
        if textless is None or textless == event:
            continue
        first_id, header = log.db.execute(
            "SELECT id, header FROM records WHERE (stream, seq) = (?, ?)",
            (origin.stream, origin.seq),
        ).fetchone()
        body = stored_header(header).blank(origin.local_id - first_id, json.encode(textless))
        log.db.execute("UPDATE events SET body = ? WHERE id = ?", (body, origin.local_id))
        log.failures.fold(textless, origin)
        topics[event.topic] = None
        local_ids.append(origin.local_id)
    if not local_ids:
        return False
    rewrite_around(log.db, "events", "body", local_ids)
    log.set_local(HAS_BLANKS, True)
    erase_copies(log, list(topics))
    return True


def erase_copies(log: "Log", topics: list[str]) -> None:
    """Inside a write: have the WAL and the features' own files drop text that the log has lost."""
    for projection in log.projections.all:
        projection.blanked(topics)
    log.changes.blanked = True


def verify(log: "Log", record: Record, header: Header, key: bytes) -> None:
    """Check a record from another host. Any member can make a blank, so it must say nothing."""
    for body in records.verify(record, header, key):
        if (event := log.projections.decode(body)) and event.without_text() != event:
            raise PeerFault(f"record {header.seq} of {header.stream} holds a forged blank")
        log.set_local(HAS_BLANKS, True)
