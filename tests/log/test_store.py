from random import Random

import pytest
from msgspec import structs

from swb.log import database, store
from swb.log.projection import Event, Origin, folds
from swb.log.records import read_header
from swb.protocol.errors import PeerFault
from tests.log.toys import (
    KEYS,
    Noted,
    Notes,
    accept,
    copy,
    lacking,
    notes,
    open_log,
    restarted,
    stored_events,
    transaction,
    write,
)


class Starred(Event, tag="star.given"):
    topic = "star:"


class NotesAndStars(Notes):
    """A later version, which knows one more kind of event."""

    schema = (*Notes.schema, "CREATE TABLE stars (stamp)")

    @folds
    def _starred(self, event: Starred, origin: Origin):
        self.log.db.execute("INSERT INTO stars VALUES (?)", (origin.stamp,))


def test_a_transaction_is_one_record_that_another_host_folds():
    a, b = open_log("a"), open_log("b")
    record = write(a, Noted("x", "one"), Noted("y", "two"))
    assert len(record.events) == 2 and a.heads == {a.stream: 1}
    assert accept(b, record)
    assert notes(a) == notes(b) == {"x": "one", "y": "two"}


def test_an_event_can_be_read_before_its_record_is_sealed():
    log = open_log()
    with transaction(log):
        first = log.append(Noted("x", "one"))
        assert log.event(first.local_id, Noted).text == "one"
        second = log.append(Noted("x", "two"))
        assert [origin for _, origin in log.events_of("note:x")] == [first, second]
    assert log.events_after(first.local_id, 10) == [(Noted("x", "two"), second)]


def test_a_record_is_stored_once_and_never_over_a_gap():
    a, b = open_log("a"), open_log("b")
    first, second = write(a, Noted("x")), write(a, Noted("y"))
    assert not accept(b, second) and b.heads == {}
    assert all(accept(b, record) for record in (first, first, second, first))
    assert stored_events(b) == stored_events(a)


@pytest.mark.parametrize(
    "damage",
    [{"signature": bytes(64)}, {"events": [b'{"kind":"note.written","name":"y"}']}, {"events": []}],
)
def test_a_record_that_its_host_did_not_sign_is_refused(damage):
    record, b = write(open_log("a"), Noted("x")), open_log("b")
    with pytest.raises(PeerFault):
        accept(b, structs.replace(record, **damage))
    assert b.heads == notes(b) == {}


def test_a_restart_opens_a_new_stream_that_waits_for_the_old_one():
    a, b = open_log("a"), open_log("b")
    earlier = write(a, Noted("x", "before"))
    again = restarted(a)
    later = write(again, Noted("x", "after"))
    assert again.heads == {a.stream: 1, again.stream: 1} and again.stream != a.stream
    assert not accept(b, later)
    assert accept(b, earlier) and accept(b, later)
    assert notes(b) == {"x": "after"}


def test_a_restored_host_gets_its_lost_records_back():
    a, b = open_log("a"), open_log("b")
    write(a, Noted("kept"))
    a.db.backup(backup := database.open_writer(":memory:"))
    write(a, Noted("lost"))
    copy(a, b)
    restored = open_log("a", backup)
    write(restored, Noted("new"))
    copy(restored, b)
    copy(b, restored)
    assert notes(restored).keys() == notes(b).keys() == {"kept", "lost", "new"}


def test_an_event_sorts_after_everything_that_its_author_had_seen():
    a, b = open_log("a"), open_log("b")
    write(a, *(Noted("x", "from a") for _ in range(5)))
    copy(a, b)
    b.world.wall -= 10**9
    write(b, Noted("x", "from b"))
    copy(b, a)
    assert notes(a) == notes(b) == {"x": "from b"}
    write(a, Noted("x", "from a again"))
    assert notes(a) == {"x": "from a again"}


@pytest.mark.parametrize("commit_failed", [False, True])
def test_a_rollback_undoes_tables_and_memory(commit_failed):
    log = open_log()
    write(log, Noted("kept"))
    stream = log.stream
    log.begin()
    log.append(Noted("undone"))
    log.seal()
    log.roll_back(commit_failed=commit_failed)
    assert log.heads == {stream: 1} and log.projections.all[0].topics == {"note:kept"}
    # A failed commit may have reached a backup, so its number is never used again.
    header = read_header(write(log, Noted("next")).header)
    assert (header.stream == stream, header.seq) == ((False, 1) if commit_failed else (True, 2))
    assert notes(log).keys() == {"kept", "next"}


def test_an_unknown_event_is_relayed_and_is_folded_after_an_upgrade():
    new, old, far = open_log("a", None, NotesAndStars), open_log("b"), open_log("c")
    write(new, Starred(), Noted("x"))
    copy(new, old)
    assert [event for event, _ in old.events_after(0, 10)] == [Noted("x")]
    copy(old, far)
    upgraded = restarted(far, NotesAndStars)
    stars = [log.db.execute("SELECT * FROM stars").fetchall() for log in (upgraded, new)]
    assert stars[0] == stars[1] != []
    assert len(upgraded.events_of("star:")) == 1


def test_a_large_transaction_is_split_into_records_that_can_be_sent(monkeypatch):
    monkeypatch.setattr(store, "LARGEST_RECORD_BYTES", 1000)
    a, b = open_log("a"), open_log("b")
    write(a, *(Noted(str(number), "x" * 600) for number in range(5)))
    assert [len(record.events) for record in lacking(a, b)] == [2, 2, 1]
    copy(a, b)
    assert len(notes(b)) == 5


def test_reading_keeps_the_order_of_storing_and_stops_at_the_size_limit():
    a, b = open_log("a"), open_log("b")
    stored = [write(a, Noted("1")), write(a, Noted("2")), write(b, Noted("3"))]
    copy(b, a)
    stored.append(write(a, Noted("4")))
    assert list(lacking(a, open_log("c"))) == stored
    assert a.read({a.stream: 0}, max_bytes=1) == (a.stream, 1, stored[:1])


def test_elapsed_time_survives_a_restart_and_ignores_the_wall_clock():
    log = open_log()
    log.world.steady += 5000
    log.world.wall += 10**9
    write(log, Noted("x"))
    assert log.elapsed_ms() == restarted(log).elapsed_ms() == 5000


def test_a_cursor_from_the_future_starts_again():
    log = open_log()
    write(log, Noted("x"), Noted("y"))
    assert [log.valid_cursor(cursor) for cursor in (1, 2, 3)] == [1, 2, 0]


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_arrival_gives_the_same_tables_as_a_refold(seed):
    random, records = Random(seed), []
    logs = [open_log(name) for name in KEYS]
    for step in range(60):
        place = random.randrange(len(logs))
        if random.random() < 0.1:
            logs[place] = restarted(logs[place])
        elif records and random.random() < 0.5:
            accept(logs[place], random.choice(records))
        else:
            records.append(write(logs[place], Noted(random.choice("xyz"), str(step))))
    for log in logs:
        waiting = random.sample(records, len(records))
        for _ in records:
            waiting = [record for record in waiting if not accept(log, record)]
        assert not waiting
    expected = notes(logs[0])
    for log in logs:
        assert (notes(log), stored_events(log)) == (expected, stored_events(logs[0]))
        with transaction(log):
            log.refold()
        assert notes(log) == expected
