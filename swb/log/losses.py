"""What a salvage could not read: waiting for other hosts to send it again, and reporting the rest.

A missing event is `awaited`, so that other hosts never take it for a pruned one. `Log.missing` has
the records that such events belong to. Once nobody can send them, they count as pruned, which lets
other hosts read past them, and as lost, until the operator acknowledges that.
"""

from msgspec import Struct

from swb.log import blanks, pruning
from swb.log.database import REPAIR
from swb.log.records import Header, Record
from swb.log.store import Log

# Local values.
LOSS = "loss"
REFILLED_FROM = "refilled_from"  # The lowest id that was refilled since `move_past_cursors`.


class Loss(Struct, omit_defaults=True):
    kept_in: str = ""  # The damaged file.
    events: int = 0  # Those that no other host had.
    uncounted: bool = False  # What said which records there were is damaged too.
    local_values: bool = False


def count_missing(log: Log) -> int:
    if not log.missing:
        return 0
    rows = log.db.execute("SELECT stream, seq, count(*) FROM awaited GROUP BY 1, 2")
    return sum(count for stream, seq, count in rows if (stream, seq) in log.missing)


def refill(log: Log, record: Record, header: Header, key: bytes) -> None:
    """Take a record of `log.missing` from another host, if that one has all that we lack of it."""
    log.seal()
    blanks.verify(log, record, header, key)
    stream, seq = place = (header.stream, header.seq)
    where = "WHERE (stream, seq) = (?, ?)"
    held = log.db.execute(f"SELECT id FROM records {where}", place).fetchone()
    wanted = list(range(header.size))
    if held or seq <= log.floors.get(stream, 0):
        awaited = log.db.execute(f"SELECT position FROM awaited {where}", place)
        wanted = [position for (position,) in awaited if position < header.size]
    events = [(n, body) for n in wanted if (body := record.events[n]) is not None]
    if len(events) < len(wanted) or not log.holds(stream, seq - 1):
        return
    log.db.execute(f"DELETE FROM awaited {where}", place)
    first_id = log.missing.pop(place)
    if held:
        then = log.origin(held[0])
        log.add_events(header, held[0], events, then.local_elapsed_ms, then.local_written_ms)
    else:
        log.keep(header, record, events, first_id)
    if old_id := held[0] if held else first_id:
        log.set_local(REFILLED_FROM, min(old_id, log.local(REFILLED_FROM, int) or old_id))
    if not log.missing:
        log.review_missing()


def move_past_cursors(log: Log) -> None:
    """Give new ids to the refilled events and all later ones.

    A refilled event gets its old id back, which keeps mail in order. But whoever read on while it
    was missing holds a cursor past that id, and would never see it.
    """
    if from_id := log.local(REFILLED_FROM, int):
        log.renumber(from_id)
        log.set_local(REFILLED_FROM, None)
        log.set_local(REPAIR, log.world.random_bytes(8).hex())


def give_up(log: Log) -> None:
    """Stop waiting for what is missing. Any host that still has it will drop it."""
    loss = log.local(LOSS, Loss) or Loss()
    loss.events += count_missing(log)
    log.set_local(LOSS, loss)
    for stream, seq in log.missing:
        log.db.execute("DELETE FROM awaited WHERE (stream, seq) = (?, ?)", (stream, seq))
        pruning.raise_floor(log, stream, seq)
    log.review_missing()
