"""What swb needs of SQLite, and how it checkpoints."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from swb.log import database
from swb.log.checkpoints import Checkpoints
from swb.protocol.errors import DaemonFailed
from tests.log.toys import Noted, open_log, write


def test_an_old_sqlite_is_refused_by_name_before_anything_is_written(monkeypatch, tmp_path):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(DaemonFailed, match=r"SQLite 3\.35"):
        database.open_writer(tmp_path / "swb.db")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("checkpoint", ["run", "shrink"])
def test_no_checkpoint_runs_while_another_program_could_reset_the_wal(tmp_path, checkpoint):
    path = tmp_path / "swb.db"
    with (
        closing(database.open_writer(path)) as db,
        closing(sqlite3.connect(path, isolation_level=None)) as litestream,
    ):
        before = path.read_bytes()
        write(open_log("a", db), Noted("large", "x" * 9_000_000))
        assert path.stat().st_size == len(before), "a commit checkpointed"

        checkpoints = Checkpoints(db)
        litestream.execute("BEGIN IMMEDIATE")
        getattr(checkpoints, checkpoint)()
        assert checkpoints.is_due() and path.read_bytes() == before
        litestream.rollback()

        getattr(checkpoints, checkpoint)()
        db.execute("DELETE FROM local")
        assert path.stat().st_size > 18_000_000 and not checkpoints.is_due()
        assert checkpoint == "run" or Path(f"{path}-wal").stat().st_size < 100_000
