"""Noticing damage that SQLite doesn't: it has no checksums, so it returns a ruined value as is."""

import sqlite3

from swb.log.records import Header, read_header
from swb.protocol.errors import PeerFault

# A longer row spills onto pages that have no structure for SQLite to check.
_LONG_BYTES = 3000


class Damaged(sqlite3.DatabaseError):
    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def stored_header(encoded: bytes) -> Header:
    try:
        return read_header(encoded)
    except PeerFault as error:
        raise Damaged(str(error)) from None


def check_event(header: Header, position: int, body: bytes) -> None:
    if not header.names(position, body):
        raise Damaged(f"an event of record {header.seq} of {header.stream} has the wrong hash")


def check_pages(db: sqlite3.Connection) -> None:
    """Raise if a page of the log is damaged. Nearly all of its time is spent outside Python."""
    (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise Damaged(verdict)
    for encoded, position, body in db.execute(
        "SELECT header, e.id - r.id, body FROM records r "
        "CROSS JOIN events e ON e.id >= r.id AND e.id < r.id + r.size "
        "WHERE length(body) > ?1 OR (length(header) > ?1 AND e.id = r.id + r.size - 1)",
        (_LONG_BYTES,),
    ):
        check_event(stored_header(encoded), position, body)
