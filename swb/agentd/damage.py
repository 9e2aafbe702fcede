"""Looks for damage to the database, and puts a salvaged one in a damaged one's place."""

import asyncio
import glob
import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from swb.log import database
from swb.log.integrity import check_pages
from swb.log.salvage import salvage
from swb.protocol.errors import DaemonFailed
from swb.system import drafts, files

CHECK_EVERY_S = 24 * 3600


async def check_forever(path: Path) -> None:
    """Find damage while other hosts still hold the events, and before anyone needs the page."""
    while True:
        db = database.open_reader(path)
        try:
            await asyncio.to_thread(_check_and_close, db)
        finally:
            with suppress(sqlite3.ProgrammingError):  # It is closed, unless agentd is stopping.
                db.interrupt()
        await asyncio.sleep(CHECK_EVERY_S)


def _check_and_close(db: sqlite3.Connection) -> None:
    with closing(db):
        check_pages(db)


def replace_damaged(path: Path, own_key: bytes) -> Path:
    """Gives where the damaged file is kept."""
    kept = Path(f"{path}.corrupt-{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}")
    with drafts.draft_folder(path.parent) as folder:
        try:
            salvage(path, folder / path.name, str(kept), own_key)
        except sqlite3.Error as error:
            raise DaemonFailed(
                f"{path} is damaged, and a salvaged copy can't be written beside it ({error}). "
                "Free as much disk space as it takes, and run `swb up`."
            ) from None
        (folder / path.name).rename(f"{kept}-salvaged")
    files.sync(path.parent)
    finish_replacing(path)
    return kept


def finish_replacing(path: Path) -> None:
    """The swap takes several renames, so every start completes one that a crash cut short."""
    drafts.remove_abandoned(path.parent)
    for salvaged in path.parent.glob(f"{glob.escape(path.name)}.corrupt-*-salvaged"):
        kept = str(salvaged).removesuffix("-salvaged")
        for suffix in ("-wal", "-shm", ""):
            with suppress(FileNotFoundError):
                Path(f"{path}{suffix}").rename(kept + suffix)
        salvaged.rename(path)
        files.sync(path.parent)
