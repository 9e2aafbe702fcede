"""Copy the database while agentd runs, replicate it with Litestream, and restore from either.

Only the database is copied. The host's key and its token are files beside it and stay there.
"""

import json
import logging
import os
import re
import shutil
import sqlite3
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import NoReturn, TextIO
from urllib.parse import unquote

from swb.log.database import LOG_TABLES, check_sqlite, is_corruption, mark_restored
from swb.log.integrity import check_pages
from swb.log.salvage import salvage
from swb.protocol.errors import Conflict, InvalidArgument, NotFound, Unreachable
from swb.system import drafts, files

# Up to this release Litestream embeds a SQLite in which a checkpoint that races a WAL reset can
# corrupt the database being backed up (fixed in SQLite 3.51.3).
LAST_RACY_LITESTREAM = (0, 5, 16)
FIRST_RESTART_DELAY_S = 1
LONGEST_RESTART_DELAY_S = 60
# Litestream goes on after a failed upload, and says so again at each try, minutes apart.
FAILURE_COUNTS_FOR_S = 15 * 60
_REPEATED_FAILURE = re.compile(rb"level=ERROR .* consecutive_errors=(?!1\b)")

log = logging.getLogger(__name__)


def copy(database: Path, target: Path) -> None:
    """Write one consistent, self-contained copy of a database that may be in use."""
    with _new_database(target) as draft:
        if not _copied_whole(database, draft):
            raise InvalidArgument(
                "The database is damaged, and nothing was written. "
                "Run `swb down` and `swb up`, which salvages it, and try again."
            )


def restore(source: str, database: Path, host: str | None) -> bool:
    """Make `database` from a copy, from a replica, or from `host`'s replica under a base URL.

    Gives whether the source was whole. If it was not, all that is readable has been salvaged.
    """
    check_sqlite()
    copies = list(Path(source).glob("swb-*Z.db"))
    if copies and not (host and Path(source, host).is_dir()):
        latest = max(copies, key=lambda copy: copy.name.rpartition("-")[2])
        raise InvalidArgument(f"{source} holds copies. Name one, such as the latest: {latest}")
    with _new_database(database) as draft:
        if "://" in source or Path(source).is_dir():
            _fetch(locate(source), host, file := draft.with_name("fetched.db"))
        else:
            file = Path(source)
        if not (is_whole := _copied_whole(file, draft)):
            _salvage(file, draft, source)
        with closing(sqlite3.connect(draft)) as db, db:
            mark_restored(db)
        _forget_replication(database)
    return is_whole


def _salvage(damaged: Path, draft: Path, source: str) -> None:
    for stale in draft.parent.glob(f"{draft.name}*"):
        stale.unlink()
    if not salvage(damaged, draft, source, None):
        raise InvalidArgument(f"No record of swb's is readable in {source}. Nothing was written.")


def _forget_replication(database: Path) -> None:
    """Litestream's notes on a database that has been replaced would describe the wrong history."""
    shutil.rmtree(database.with_name(f".{database.name}-litestream"), ignore_errors=True)


def _fetch(place: str, host: str | None, draft: Path) -> None:
    for replica in [place, *([replica_of(place, host)] if host else [])]:
        with _configured(draft, replica) as options:
            _run_litestream("restore", *options, "-if-replica-exists", str(draft))
        if draft.exists():
            return
    raise NotFound(
        f"There is no replica at {place}. Give the one that `swb backup --follow` printed, which "
        "ends in the host's id. `swb hosts --json` on a member shows that id too."
    )


def locate(place: str) -> str:
    """A place for replicas, as an absolute path or an S3 URL."""
    scheme, is_url, rest = place.partition("://")
    if not is_url:
        return str(Path(place).expanduser().resolve())
    if scheme.lower() == "file":
        return locate(unquote(rest))
    if scheme.lower() != "s3" or not rest:
        raise InvalidArgument(f"{place} can't hold a replica. Give a folder or s3://BUCKET/PATH.")
    return f"s3://{rest}"


def replica_of(base: str, host: str) -> str:
    """Where one host replicates under `base`. Hosts that shared a path would erase each other."""
    place, mark, query = base.partition("?") if base.startswith("s3://") else (base, "", "")
    return f"{place.rstrip('/')}/{host}{mark}{query}"


def check_litestream(*, allow_wal_race: bool) -> None:
    """Refuse a Litestream that is missing, or that could corrupt the live database."""
    reported = _run_litestream("version")
    found = re.fullmatch(r"v?(\d+)\.(\d+)\.(\d+)\S*", reported)
    if allow_wal_race or (found and tuple(map(int, found.groups())) > LAST_RACY_LITESTREAM):
        return
    last = ".".join(map(str, LAST_RACY_LITESTREAM))
    raise Conflict(
        f"This Litestream is {reported}. Releases up to {last} have a rare race on SQLite's WAL "
        "that can corrupt the live database. Install a later release, take copies with "
        "`swb backup PATH`, or accept the risk with --allow-wal-race."
    )


def sole_follower(database: Path) -> AbstractContextManager[TextIO]:
    """The lock that keeps a second Litestream off the database."""
    refusal = Conflict(
        f"Litestream already follows {database}. First end that `swb backup --follow`, "
        "or if it is a service, run `swb backup --stop`."
    )
    return files.locked(database.with_name(f"{database.name}.follow"), refusal)


def follow(database: Path, replica: str, lock: int) -> NoReturn:
    """Keep Litestream replicating until this process is interrupted."""
    delay_s = FIRST_RESTART_DELAY_S
    _failure_file(database).unlink(missing_ok=True)
    while True:
        started = time.monotonic()
        status = _replicate(database, replica, lock)
        if time.monotonic() - started > LONGEST_RESTART_DELAY_S:
            delay_s = FIRST_RESTART_DELAY_S
        log.warning("Litestream ended with status %d. Restarting it in %d s.", status, delay_s)
        time.sleep(delay_s)
        delay_s = min(2 * delay_s, LONGEST_RESTART_DELAY_S)


def _replicate(database: Path, replica: str, lock: int) -> int:
    # Litestream inherits the lock, so that one orphaned by `kill -9` still keeps a second away.
    # In a session of its own it misses Ctrl-C: a second signal would cut its last sync short.
    with _configured(database, replica) as options:
        command = [_litestream(), "replicate", *options, "-log-level", "warn"]
        followed = _identity(database)
        litestream = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            start_new_session=True,
            pass_fds=[lock],
            umask=0o077,
        )
        threading.Thread(target=_watch_log, args=(litestream.stdout, database), daemon=True).start()
        try:
            while _identity(database) == followed:
                with suppress(subprocess.TimeoutExpired):
                    return litestream.wait(1)
            # A salvage has replaced the file, and Litestream would go on following the old one.
            litestream.kill()
            status = litestream.wait()
            _forget_replication(database)
            return status
        finally:
            litestream.terminate()
            litestream.wait()


def _watch_log(lines: Iterable[bytes], database: Path) -> None:
    for line in lines:
        with suppress(OSError):
            if _REPEATED_FAILURE.search(line):
                files.write_atomically(_failure_file(database), line)
        with suppress(OSError):
            os.write(1, line)


def recent_failure(database: Path) -> str | None:
    """What Litestream said, if it has lately failed to replicate more than once in a row."""
    path = _failure_file(database)
    with suppress(FileNotFoundError):
        if time.time() - path.stat().st_mtime < FAILURE_COUNTS_FOR_S:
            return path.read_text(errors="replace").partition("level=ERROR ")[2].strip()
    return None


def _failure_file(database: Path) -> Path:
    return database.with_name(f"{database.name}.follow-failure")


def _identity(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


@contextmanager
def _configured(database: Path, replica: str) -> Iterator[list[str]]:
    """Litestream's options. Given a folder as a URL, it would write "a b" to "a%20b"."""
    target = {"url" if replica.startswith("s3://") else "path": replica}
    config = {"dbs": [{"path": str(database), "replica": target}]}
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yml") as file:
        print(json.dumps(config, ensure_ascii=False), file=file, flush=True)  # JSON is YAML.
        yield ["-config", file.name, "-no-expand-env"]


@contextmanager
def _new_database(path: Path) -> Iterator[Path]:
    """Yield a draft path. Unless the block fails, the draft then becomes `path`, all at once."""
    refuse_existing(path)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with drafts.draft_folder(path.parent) as folder:
            draft = folder / "swb.db"
            yield draft
            draft.chmod(0o600)
            files.sync(draft)
            refuse_existing(path)
            draft.rename(path)
        files.sync(path.parent)
    except OSError as error:
        raise InvalidArgument(f"Can't write {path}: {error.strerror}.") from error
    except sqlite3.Error as error:
        raise InvalidArgument(f"Can't copy the database: {error}. Nothing was written.") from error


def refuse_existing(path: Path) -> None:
    # SQLite would replay a stray WAL into the new file.
    for existing in (path, path.with_name(f"{path.name}-wal")):
        if os.path.lexists(existing):
            raise Conflict(
                f"{existing} exists, and swb overwrites nothing. Choose another place, or move it "
                "away (after `swb down`, if it is agentd's)."
            )


def _copied_whole(source: Path, draft: Path) -> bool:
    """False if the source is damaged."""
    try:
        _copy(source, draft)
        _check(draft)
    except sqlite3.DatabaseError as error:
        if not is_corruption(error):
            raise
        return False
    return True


def _copy(source: Path, draft: Path) -> None:
    if not source.is_file():
        raise NotFound(f"There is no database at {source}.")
    with (
        closing(sqlite3.connect(f"{source.resolve().as_uri()}?mode=ro", uri=True)) as reader,
        closing(sqlite3.connect(draft)) as writer,
    ):
        # One step is one read transaction, which blocks no writer in WAL mode.
        reader.backup(writer)


def _check(draft: Path) -> None:
    with closing(sqlite3.connect(draft)) as db:
        db.execute("PRAGMA journal_mode = DELETE")  # One file, with no WAL beside it.
        if not {name for (name,) in db.execute("SELECT name FROM sqlite_master")} >= LOG_TABLES:
            raise InvalidArgument("That is not a database of swb's. Nothing was written.")
        check_pages(db)


def _litestream() -> str:
    if program := shutil.which("litestream"):
        return program
    raise NotFound("Litestream is not on PATH. Install it from https://litestream.io/install/.")


def _run_litestream(*arguments: str) -> str:
    done = subprocess.run([_litestream(), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise Unreachable(
            f"`litestream {arguments[0]}` failed: {(done.stderr or done.stdout).strip()}"
        )
    return done.stdout.strip()
