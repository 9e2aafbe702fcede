"""A real log and database, with one small projection and clocks that the test moves."""

from contextlib import contextmanager
from random import Random

from swb.log import database, pruning
from swb.log.keys import HostKey
from swb.log.projection import Event, Origin, Projection, Projections, folds
from swb.log.records import read_header
from swb.log.store import Log
from swb.log.world import World
from swb.protocol.limits import DAY_MS, MIB

KEYS = {name: HostKey(name.encode() * 32) for name in "abcd"}
PUBLIC_KEYS = {key.host: key.public for key in KEYS.values()}
_random = Random(0)


class Noted(Event, tag="note.written"):
    name: str
    text: str = ""
    keep_days: int | None = None  # None while the note is open.

    @property
    def topic(self):
        return f"note:{self.name}"


class Notes(Projection):
    """Keeps the latest version of each note, and in memory the names of all."""

    schema = ("CREATE TABLE notes (topic TEXT PRIMARY KEY, text, keep_days, stamp)",)

    def __init__(self, log):
        self.log = log

    def reload(self):
        self.topics = {topic for (topic,) in self.log.db.execute("SELECT topic FROM notes")}

    @folds
    def _noted(self, event: Noted, origin: Origin):
        self.topics.add(event.topic)
        self.log.db.execute(
            "REPLACE INTO notes SELECT ?, ?, ?, ? "
            "WHERE NOT EXISTS (SELECT 1 FROM notes WHERE topic = ? AND stamp > ?)",
            (event.topic, event.text, event.keep_days, origin.stamp, event.topic, origin.stamp),
        )

    def kept_days(self, topic):
        query = "SELECT keep_days FROM notes WHERE topic = ?"
        return self.log.db.execute(query, (topic,)).fetchone()[0]

    def forget(self, topic):
        self.topics.discard(topic)
        self.log.db.execute("DELETE FROM notes WHERE topic = ?", (topic,))


class StillWorld(World):
    def __init__(self):
        self.wall, self.steady = 1_800_000_000_000, 0

    def wall_ms(self):
        return self.wall

    def steady_ms(self):
        return self.steady

    def random_bytes(self, count):
        return _random.randbytes(count)

    def pass_days(self, days):
        self.wall += days * DAY_MS
        self.steady += days * DAY_MS


def open_log(name="a", db=None, projection=Notes, world=None):
    log = Log(db or database.open_writer(":memory:"), KEYS[name], world or StillWorld())
    log.open(Projections([projection(log)]))
    return log


def restarted(log, projection=Notes):
    return open_log(next(n for n, key in KEYS.items() if key is log.key), log.db, projection)


@contextmanager
def transaction(log):
    log.begin()
    try:
        yield
    except BaseException:
        log.roll_back()
        raise
    log.seal()
    log.db.commit()


def write(log, *events):
    """Commit events as one record, and give that record."""
    with transaction(log):
        for event in events:
            log.append(event)
    return log.changes.records[-1][1]


def accept(log, record):
    header = read_header(record.header)
    with transaction(log):
        return log.accept(record, header, PUBLIC_KEYS[header.stream.partition("-")[0]])


def lacking(source, target):
    """The records that `target` lacks, as `source` would send them."""
    sent = dict(target.heads)
    while behind := {s: sent.get(s, 0) for s, seq in source.heads.items() if sent.get(s, 0) < seq}:
        stream, sent_seq, records = source.read(behind, MIB)
        sent[stream] = sent_seq
        yield from records


def copy(source, target):
    for record in list(lacking(source, target)):
        assert accept(target, record)


def notes(log):
    rows = log.db.execute("SELECT topic, text FROM notes")
    return {topic.removeprefix("note:"): text for topic, text in rows}


def stored_events(log):
    return sorted(body for (body,) in log.db.execute("SELECT body FROM events"))


def finished(name, days=7):
    return Noted(name, "finished", days)


def prune(log, *, after_days=0):
    """Gives the number of transactions that it took."""
    log.world.pass_days(after_days)
    after_id, slices = 0, 0
    while after_id is not None:
        with transaction(log):
            after_id = pruning.prune_slice(log, after_id)
        slices += 1
    return slices
