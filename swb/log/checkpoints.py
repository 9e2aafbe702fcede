"""Copies the WAL into the database, in a way that is safe beside Litestream.

Before SQLite 3.51.3, a checkpoint can corrupt the database if another connection restarts the WAL
just as it begins. Only the holder of the write lock can restart the WAL, so one connection holds
that lock while a second checkpoints. No mode of `wal_checkpoint` does that by itself: each goes on
without the lock if it is busy. Automatic checkpoints are off for the same reason.
"""

import os
import sqlite3
from contextlib import closing, suppress

from swb.log.database import FORMAT, WAL_BYTES, open_durable


class Checkpoints:
    """A busy or full database is left as it is, for a later try."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._path: str = db.execute("PRAGMA database_list").fetchone()[2]

    def is_due(self) -> bool:
        # When the WAL restarts, its file is cut back to this size.
        try:
            return os.path.getsize(f"{self._path}-wal") > WAL_BYTES  # noqa: PTH202
        except OSError:
            return False

    def run(self) -> None:
        with (
            suppress(sqlite3.OperationalError),
            closing(open_durable(self._path, timeout_s=0)) as lock,
            closing(open_durable(self._path, timeout_s=0)) as db,
        ):
            lock.execute("BEGIN IMMEDIATE")
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def shrink(self) -> None:
        """Give the space of freed pages, and of the WAL, back to the disk."""
        self.run()
        with (
            suppress(sqlite3.OperationalError),
            closing(open_durable(self._path, timeout_s=0)) as db,
        ):
            # The first write after a whole checkpoint restarts the WAL and cuts it to the limit.
            db.execute("PRAGMA journal_size_limit = 0")
            db.execute(f"PRAGMA user_version = {FORMAT}")
