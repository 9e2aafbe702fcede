"""Copy the database while agentd runs, replicate it with Litestream, and restore from either.

Only the database is copied. The host's key and its token are files beside it and stay there.
"""

import fcntl
import logging
import os
import re
import shutil
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, unquote, urlsplit

from swb.protocol.errors import SwbError

# Up to this release Litestream embeds a SQLite in which a checkpoint that races a WAL reset can
# corrupt the database being backed up (fixed in SQLite 3.51.3).
LAST_RACY_LITESTREAM = (0, 5, 16)
FIRST_RESTART_DELAY_S = 1
LONGEST_RESTART_DELAY_S = 60

log = logging.getLogger(__name__)


def copy(database: Path, target: Path) -> None:
    """Write one consistent, self-contained copy of a database that may be in use."""
    with _new_database(target) as draft:
        _copy(database, draft)


def restore(source: str, database: Path) -> None:
    """Make `database` from a copy or from a Litestream replica, given as a URL or a folder."""
    with _new_database(database) as draft:
        if "://" in source or Path(source).is_dir():
            _run_litestream("restore", "-o", str(draft), _replica_url(source))
        else:
            _copy(Path(source), draft)
        # Litestream's notes on the database that was here would describe the wrong history.
        shutil.rmtree(database.with_name(f".{database.name}-litestream"), ignore_errors=True)


def replica_of(base: str, host: str) -> str:
    """Where one host replicates under `base`. Hosts that shared a path would erase each other."""
    url = urlsplit(_replica_url(base))
    path = f"{url.path.rstrip('/')}/{quote(host)}"
    return f"{url.scheme}://{url.netloc}{path}" + (f"?{url.query}" if url.query else "")


def check_litestream(*, allow_wal_race: bool) -> None:
    """Refuse a Litestream that is missing, or that could corrupt the live database."""
    reported = _run_litestream("version")
    found = re.fullmatch(r"v?(\d+)\.(\d+)\.(\d+)\S*", reported)
    if allow_wal_race or (found and tuple(map(int, found.groups())) > LAST_RACY_LITESTREAM):
        return
    last = ".".join(map(str, LAST_RACY_LITESTREAM))
    raise SwbError(
        f"This Litestream is {reported}. Releases up to {last} have a rare race on SQLite's WAL "
        "that can corrupt the live database. Install a later release, take copies with "
        "`swb backup PATH`, or accept the risk with --allow-wal-race."
    )


def follow(database: Path, replica: str) -> NoReturn:
    """Keep Litestream replicating until this process is interrupted."""
    _require_file(database)
    with database.with_name(f"{database.name}.follow").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SwbError(
                f"Litestream already follows {database}, and a database takes one replica. "
                "End the other `swb backup --follow` first."
            ) from None
        delay_s = FIRST_RESTART_DELAY_S
        while True:
            started = time.monotonic()
            status = _replicate(database, replica, lock.fileno())
            if time.monotonic() - started > LONGEST_RESTART_DELAY_S:
                delay_s = FIRST_RESTART_DELAY_S
            log.warning("Litestream ended with status %d. Restarting it in %d s.", status, delay_s)
            time.sleep(delay_s)
            delay_s = min(2 * delay_s, LONGEST_RESTART_DELAY_S)


def _replicate(database: Path, replica: str, lock: int) -> int:
    # Litestream inherits the lock, so that one orphaned by `kill -9` still keeps a second away.
    # In a session of its own it misses Ctrl-C: a second signal would cut its last sync short.
    with subprocess.Popen(
        [_litestream(), "replicate", "-log-level", "warn", database, replica],
        pass_fds=[lock],
        start_new_session=True,
        umask=0o077,
    ) as litestream:
        try:
            return litestream.wait()
        finally:
            litestream.terminate()
            litestream.wait()


def _replica_url(location: str) -> str:
    if "://" not in location:
        return Path(location).expanduser().resolve().as_uri()
    url = urlsplit(location)
    if url.scheme == "file":
        return _replica_url(unquote(url.netloc + url.path))
    if url.scheme != "s3" or not url.netloc:
        raise SwbError(f"Can't replicate to {location}. Give a folder or s3://BUCKET/PATH.")
    return location


@contextmanager
def _new_database(path: Path) -> Iterator[Path]:
    """Yield a draft path. Once it holds a sound database it becomes `path`, whole or not at all."""
    _refuse_existing(path)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".swb-draft-") as folder:
            draft = Path(folder, "swb.db")
            yield draft
            _seal(draft)
            _refuse_existing(path)
            draft.rename(path)
        _sync(path.parent)
    except OSError as error:
        raise SwbError(f"Can't write {path}: {error.strerror}.") from error
    except sqlite3.Error as error:
        raise SwbError(f"Can't copy the database: {error}. Nothing was written.") from error


def _refuse_existing(path: Path) -> None:
    # SQLite would replay a stray WAL into the new file.
    for existing in (path, path.with_name(f"{path.name}-wal")):
        if os.path.lexists(existing):
            raise SwbError(f"{existing} exists, and swb overwrites nothing. Move it away first.")


def _require_file(database: Path) -> None:
    if not database.is_file():
        raise SwbError(f"There is no database at {database}.")


def _copy(source: Path, draft: Path) -> None:
    _require_file(source)
    with (
        closing(sqlite3.connect(f"{source.resolve().as_uri()}?mode=ro", uri=True)) as reader,
        closing(sqlite3.connect(draft)) as writer,
    ):
        # One step is one read transaction, which blocks no writer in WAL mode.
        reader.backup(writer)


def _seal(draft: Path) -> None:
    with closing(sqlite3.connect(draft)) as db:
        db.execute("PRAGMA journal_mode = DELETE")
        (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise SwbError(f"The database is damaged ({verdict}). Nothing was written.")
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'records'").fetchone():
            raise SwbError("That is not a database of swb's. Nothing was written.")
    draft.chmod(0o600)
    _sync(draft)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _litestream() -> str:
    if program := shutil.which("litestream"):
        return program
    raise SwbError("Litestream is not on PATH. Install it from https://litestream.io/install/.")


def _run_litestream(*arguments: str) -> str:
    done = subprocess.run([_litestream(), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise SwbError(
            f"`litestream {arguments[0]}` failed: {(done.stderr or done.stdout).strip()}"
        )
    return done.stdout.strip()
