import asyncio
import sqlite3
from contextlib import closing, suppress
from functools import partial

import pytest

from swb.log import database
from swb.node import writer
from swb.protocol.errors import Conflict, DaemonFailed, StorageFull
from tests.log.toys import Noted, Notes, StillWorld, notes, open_log


class SlowDisk(StillWorld):
    """A commit waits here for as long as the test clears `may_commit`."""

    def __init__(self):
        super().__init__()
        self.syncing, self.may_commit = asyncio.Event(), asyncio.Event()
        self.may_commit.set()
        self.failure = None

    async def commit(self, db):
        self.syncing.set()
        await self.may_commit.wait()
        if failure := self.failure:
            self.failure = None
            raise failure
        db.commit()


class Countdown(Notes):
    """Owes a note named "1" for one named "2", and "0" for "1"."""

    def settle(self):
        for number in (1, 2):
            if f"note:{number}" in self.topics and f"note:{number - 1}" not in self.topics:
                self.log.append(Noted(str(number - 1)))


class Host:
    def __init__(self, db, reader):
        self.disk, self.reader, self.commits = SlowDisk(), reader, []
        self.log = open_log("a", db, Countdown, self.disk)
        self.writer = writer.Writer(self.log, reader, self._committed)
        self.running = asyncio.create_task(self.writer.run())

    def _committed(self, changes):
        self.commits.append([event.name for event, _ in changes.events])

    def note(self, name, text=""):
        return self.writer.write(partial(self.log.append, Noted(name, text)))

    def fail(self, error, after_noting=None):
        def decide():
            if after_noting:
                self.log.append(Noted(after_noting))
            raise error

        return self.writer.write(decide)

    def durable(self):
        return {topic[5:] for (topic,) in self.reader.execute("SELECT topic FROM notes")}


@pytest.fixture
async def host(tmp_path):
    path = tmp_path / "swb.db"
    with closing(database.open_writer(path)) as db, closing(database.open_reader(path)) as reader:
        host = Host(db, reader)
        yield host
        host.running.cancel()
        with suppress(asyncio.CancelledError, sqlite3.DatabaseError):
            await host.running


def outcomes(*answers):
    return asyncio.gather(*answers, return_exceptions=True)


def sqlite_error(code):
    error = sqlite3.OperationalError("planted")
    error.sqlite_errorcode = code
    return error


async def test_writes_that_come_together_share_a_commit_and_a_record(host):
    origins = await asyncio.gather(*map(host.note, "xyz"))
    assert host.commits == [["x", "y", "z"]]
    assert [(origin.seq, origin.clock) for origin in origins] == [(1, 1), (1, 2), (1, 3)]


async def test_nothing_is_answered_or_read_until_it_is_durable(host):
    host.disk.may_commit.clear()
    written, refused = host.note("x"), host.fail(Conflict("x is taken"))
    await host.disk.syncing.wait()
    assert not written.done() and not refused.done()
    assert notes(host.log) == {} and host.commits == []

    host.disk.may_commit.set()
    await written
    assert host.durable() == {"x"} and isinstance(refused.exception(), Conflict)


async def test_a_write_that_fails_half_way_is_undone_and_the_others_keep_their_order(host):
    error = ValueError("a bug")
    answers = await outcomes(host.note("w"), host.note("x"), host.fail(error, "y"), host.note("z"))
    assert [answer is error for answer in answers] == [False, False, True, False]
    assert host.commits == [["w", "x", "z"]] and host.durable() == {"w", "x", "z"}


async def test_a_write_whose_caller_has_gone_does_not_run(host):
    host.note("abandoned").cancel()
    await host.note("x")
    assert host.durable() == {"x"}


async def test_what_projections_owe_joins_the_same_commit(host):
    await host.note("2")
    assert host.commits == [["2", "1", "0"]]


@pytest.mark.parametrize(("size", "most"), [(0, writer.BATCH_WRITES), (writer.BATCH_BYTES // 4, 4)])
async def test_a_flood_is_committed_in_order_in_bounded_batches(host, size, most):
    names = [f"n{number}" for number in range(2 * most + 1)]
    await asyncio.gather(*(host.note(name, "x" * size) for name in names))
    assert host.commits == [names[:most], names[most:-1], names[-1:]]


async def test_a_failed_commit_fails_its_whole_batch_and_the_next_one_works(host):
    stream = host.log.stream
    host.disk.failure = sqlite_error(sqlite3.SQLITE_FULL)
    assert [type(each) for each in await outcomes(*map(host.note, "xy"))] == [StorageFull] * 2
    assert host.commits == []
    assert (await host.note("z")).stream != stream
    assert host.durable() == {"z"}


async def test_a_database_that_is_really_full_stores_none_of_the_batch(host):
    (pages,) = host.log.db.execute("PRAGMA page_count").fetchone()
    host.log.db.execute(f"PRAGMA max_page_count = {pages + 5}")
    answers = await outcomes(host.note("small"), host.note("large", "x" * 100_000))
    assert [type(answer) for answer in answers] == [StorageFull] * 2
    await host.note("later")
    assert host.durable() == {"later"}


async def test_corruption_stops_the_writer(host):
    host.disk.failure = error = sqlite_error(sqlite3.SQLITE_CORRUPT)
    assert await outcomes(host.note("x")) == [error]
    assert host.running.exception() is error


async def test_another_programs_lock_delays_a_write_and_in_the_end_fails_it(host, tmp_path):
    with closing(sqlite3.connect(tmp_path / "swb.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        refused = host.note("x")
        while not refused.done():
            await asyncio.sleep(0.003)
            host.disk.steady += 1000
        assert isinstance(refused.exception(), DaemonFailed)
        assert host.disk.steady > writer.LOCK_TIMEOUT_MS

        delayed = host.note("y")
        await asyncio.sleep(0.01)
        other.rollback()
        await delayed
    assert host.durable() == {"y"}


async def test_stopping_cancels_the_writes_that_are_still_queued(host):
    host.disk.may_commit.clear()
    host.note("x")
    await host.disk.syncing.wait()
    queued = host.note("y")
    host.running.cancel()
    await outcomes(host.running)
    assert queued.cancelled() and host.durable() == set()
