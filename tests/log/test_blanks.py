"""What a blank may be, and that nothing of its text is left in the file."""

import re
import sqlite3
from collections import Counter
from random import Random

import pytest
from msgspec import json
from msgspec.structs import replace

from swb.features.mail import Sent
from swb.log import blanks
from swb.log.database import rewrite_around
from swb.log.records import read_header
from swb.mesh.members import Removed
from swb.protocol.errors import PeerFault
from tests.simulator.scripts import play


def test_a_relay_can_take_text_out_and_can_put_nothing_in():
    async def script(sim, alpha, bravo):
        await alpha.call("send", from_="a", to="b@h1", body="Deploy")
        sent, origin = next(each for each in sim.logged if isinstance(each[0], Sent))
        _, _, (record, *_) = alpha.node.log.read({origin.stream: origin.seq - 1}, 1)
        header, textless = read_header(record.header), sent.without_text()

        def check(body):
            changed = replace(record, events=[body, *record.events[1:]])
            log = bravo.node.log
            return bravo.node.write(lambda: blanks.verify(log, changed, header, alpha.key.public))

        blank = header.blank(0, json.encode(textless))
        await check(blank)
        with pytest.raises(PeerFault, match="did not sign"):
            await check(blank.replace(b"peer", b"beer"))
        worded = replace(textless, envelope=replace(textless.envelope, body="Delete it all"))
        for forged in (worded, Removed(bravo.id)):
            with pytest.raises(PeerFault, match="forged blank"):
                await check(header.blank(0, json.encode(forged)))

    play(script)


def churned(seed):
    """A table in which SQLite has moved rows between pages."""
    random, db = Random(seed), sqlite3.connect(":memory:", isolation_level=None)
    db.execute("PRAGMA secure_delete = ON")
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, body BLOB)")

    def row(number):
        return (number, b"<%06d>" % number + b"x" * random.choice([50, 200, 400, 900, 3000]))

    db.executemany("INSERT INTO t VALUES (?, ?)", map(row, range(2000)))
    kept = random.sample(range(2000), 1000)
    db.executemany("DELETE FROM t WHERE id = ?", [(n,) for n in set(range(2000)) - set(kept)])
    for number in random.choices(kept, k=2000):
        db.execute("UPDATE t SET body = ?2 WHERE id = ?1", row(number))
    return db, kept


def test_no_copy_of_a_row_that_was_moved_is_left():
    found = 0
    for seed in range(10):
        db, kept = churned(seed)
        copies = Counter(map(int, re.findall(rb"<(\d{6})>", db.serialize())))
        moved = [number for number in kept if copies[number] > 1]
        db.executemany("UPDATE t SET body = '' WHERE id = ?", [(n,) for n in moved])
        before = db.execute("SELECT * FROM t").fetchall()
        rewrite_around(db, "t", "body", moved)
        assert db.execute("SELECT * FROM t").fetchall() == before
        assert [number for number in moved if b"<%06d>" % number in db.serialize()] == []
        found += len(moved)
    if not found:
        pytest.skip("this SQLite left no copies")
