from random import Random

import pytest

from swb.log import pruning
from swb.protocol.limits import DAY_MS
from tests.log.toys import (
    Noted,
    accept,
    copy,
    finished,
    lacking,
    notes,
    open_log,
    prune,
    restarted,
    stored_events,
    transaction,
    write,
)


def adopt(source, target):
    with transaction(target):
        pruning.adopt_floors(target, pruning.describe_floors(source))


def sync(source, target):
    adopt(source, target)
    copy(source, target)


def test_only_topics_that_are_finished_and_old_are_dropped():
    log = open_log()
    write(log, Noted("open"), Noted("done"), finished("done"), finished("longer", 30))
    prune(log, after_days=6)
    assert notes(log).keys() == {"open", "done", "longer"}
    prune(log, after_days=2)
    assert notes(log).keys() == {"open", "longer"} and log.events_of("note:done") == []
    prune(log, after_days=300)
    assert notes(log).keys() == {"open"} and log.projections.all[0].topics == {"note:open"}


def test_age_counts_from_a_topics_last_event():
    log = open_log()
    write(log, Noted("x"))
    log.world.pass_days(20)
    write(log, finished("x"))
    prune(log, after_days=6)
    assert len(log.events_of("note:x")) == 2


@pytest.mark.parametrize("clock", ["wall", "steady"])
def test_both_clocks_must_say_that_an_event_is_old(clock):
    log = open_log()
    write(log, finished("x"))
    setattr(log.world, clock, getattr(log.world, clock) + 100 * DAY_MS)
    prune(log)
    assert "x" in notes(log)


def test_an_event_stored_under_a_clock_years_ahead_is_still_pruned():
    log = open_log()
    log.world.wall += 1000 * DAY_MS
    write(log, finished("x"))
    log.world.wall -= 1000 * DAY_MS
    prune(log, after_days=8)
    assert notes(log) == {}


def test_much_is_pruned_in_slices_and_its_space_is_freed():
    log = open_log()
    for start in range(0, 2 * pruning.SLICE + 50, 50):
        write(log, *(Noted(str(start + n), "x" * 2000, 7) for n in range(50)))
    (full,) = log.db.execute("PRAGMA page_count").fetchone()
    assert prune(log, after_days=8) == 3
    assert stored_events(log) == []
    assert log.db.execute("PRAGMA page_count").fetchone()[0] < full / 10


def test_a_stream_keeps_its_head_when_all_its_events_are_gone():
    log = open_log()
    for name in "wxyz":
        write(log, finished(name))
    prune(log, after_days=8)
    assert log.db.execute("SELECT seq FROM records").fetchall() == [(1,), (4,)]
    again = restarted(log)
    assert again.heads == again.floors == {log.stream: 4}


def test_a_newcomer_needs_the_floors_and_then_gets_only_what_survives():
    a, b = open_log("a"), open_log("b")
    for events in ([finished("w"), Noted("x")], [finished("y")], [Noted("z")]):
        write(a, *events)
    prune(a, after_days=8)
    assert not accept(b, next(lacking(a, b)))
    sync(a, b)
    assert notes(b).keys() == {"x", "z"} and b.heads == a.heads


def test_a_survivor_below_a_floor_is_still_awaited():
    a, b = open_log("a"), open_log("b")
    for event in (finished("x"), Noted("survivor"), finished("y")):
        write(a, event)
    prune(a, after_days=8)
    first, survivor, last = lacking(a, b)
    adopt(a, b)
    assert accept(b, first) and not accept(b, last)
    assert pruning.describe_floors(b) == pruning.describe_floors(a)
    assert accept(b, survivor) and accept(b, last)


def test_a_survivor_is_no_longer_awaited_once_it_is_pruned_too():
    a, b = open_log("a"), open_log("b")
    for event in (finished("x"), finished("survivor", 30), finished("y")):
        write(a, event)
    prune(a, after_days=8)
    adopt(a, b)
    prune(a, after_days=30)
    sync(a, b)
    assert b.heads == a.heads


def test_a_host_that_did_not_prune_brings_nothing_back():
    a, slow, newcomer = open_log("a"), open_log("b"), open_log("c")
    write(a, finished("x"), Noted("y"))
    copy(a, slow)
    prune(a, after_days=8)
    adopt(a, newcomer)
    copy(slow, newcomer)
    assert notes(newcomer).keys() == {"y"}


def test_an_absent_host_drops_work_that_finished_while_it_was_away():
    a, absent = open_log("a"), open_log("b")
    write(a, Noted("x", "open"))
    copy(a, absent)
    write(a, finished("x"))
    prune(a, after_days=8)
    sync(a, absent)
    assert notes(absent) == {} and absent.heads == a.heads


def test_adopting_keeps_what_the_pruning_host_never_saw():
    a, b = open_log("a"), open_log("b")
    write(a, finished("x"))
    copy(a, b)
    write(b, Noted("x", "reopened"))
    prune(a, after_days=8)
    sync(a, b)
    sync(b, a)
    assert notes(a) == notes(b) == {"x": "reopened"}


@pytest.mark.parametrize("seed", range(15))
def test_hosts_that_prune_at_different_times_agree_and_lose_nothing_open(seed):
    random, still_open = Random(seed), {}
    logs = [open_log(name) for name in "abc"]
    for step in range(80):
        log, other = random.sample(logs, 2)
        match random.choice(["open", "open", "finish", "finish", "sync", "prune"]):
            case "open":
                write(log, Noted(str(step)))
                still_open[str(step)] = log
            case "finish" if still_open:
                name = random.choice(list(still_open))
                write(still_open.pop(name), finished(name))
            case "sync":
                sync(log, other)
            case "prune":
                prune(log, after_days=random.choice([1, 8]))
    for source, target in [(0, 1), (1, 2), (2, 0), (2, 1)]:
        sync(logs[source], logs[target])
    for log in logs:
        assert stored_events(log) == stored_events(logs[0]) and notes(log) == notes(logs[0])
        assert {name for name, text in notes(log).items() if not text} == still_open.keys()
