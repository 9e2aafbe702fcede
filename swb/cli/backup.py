"""`swb backup` and `swb restore`."""

import logging
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from swb.api.verbs import Commands, JsonFlag, argument, flag, option
from swb.catalog import load_settings
from swb.cli import calls
from swb.machine import agentd_service, backup, service, state
from swb.protocol.errors import NotFound
from swb.settings import Settings

_INTERRUPTED = "swb: stopped by a signal. Run the command again."


def add(commands: Commands) -> None:
    @commands.add("backup", "swb backup ~/swb.db")
    def back_up(
        path: str | None = argument("A new file, or a folder/ to put one in."),
        follow: str | None = option("Replicate to a folder or s3://, with Litestream.", "URL"),
        as_service: bool = flag("--service", "Follow as a service, not in the foreground."),
        stop: bool = flag("--stop", "Remove that service."),
        allow_wal_race: bool = flag("--allow-wal-race", "Accept Litestream 0.5.16 or older."),
        as_json: JsonFlag = False,
    ) -> None:
        """Copy the database while agentd runs, once or continuously."""
        if [path is not None, follow is not None, stop].count(True) != 1:
            raise typer.BadParameter("give one of PATH, --follow URL and --stop")
        if as_service and follow is None:
            raise typer.BadParameter("--service goes with --follow URL")
        chosen = load_settings()
        if path is not None:
            _copy(chosen, path, as_json)
        elif follow is not None:
            _follow(chosen, follow, as_service=as_service, allow_wal_race=allow_wal_race)
        else:
            service.manager().remove(agentd_service.backup_service(chosen))
            calls.say("No service is following the database now.")

    @commands.add("restore", "swb restore ~/swb.db")
    def restore(
        source: Annotated[str, typer.Argument(help="A copy, or a replica's folder or URL.")],
        as_json: JsonFlag = False,
    ) -> None:
        """Make this host's database from a backup. It never overwrites one."""
        chosen = load_settings()
        backup.refuse_existing(chosen.database)
        _exit_on_signals(_INTERRUPTED)
        with state.locked(chosen.state_dir), backup.sole_follower(chosen.database):
            is_whole = backup.restore(source, chosen.database, _replica_name(chosen))
        has_key = (chosen.state_dir / "key").exists()
        if has_key:
            advice = "Run `swb up`. The other hosts will send what the backup lacks."
        else:
            advice = (
                "A backup holds no key, so this will be a new host. On a member, run `swb hosts "
                "remove OLD-NAME` and `swb invite`. Then run `swb up --join CODE` here."
            )
        if not is_whole:
            advice = f"The source is damaged. `swb doctor` will say if anything is lost. {advice}"
        restored = {"path": str(chosen.database), "has_key": has_key, "salvaged": not is_whole}
        calls.report(restored, [f"Restored {chosen.database}.", advice], as_json)


def _copy(chosen: Settings, typed: str, as_json: bool) -> None:
    path = Path(typed)
    if typed.endswith("/") or path.is_dir():
        path /= f"swb-{chosen.host}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}.db"
    _exit_on_signals(_INTERRUPTED)
    backup.copy(chosen.database, path)
    size = path.stat().st_size
    wrote = f"Wrote {path} ({size:,} bytes). It holds all the mail, and no keys."
    calls.report({"path": str(path), "bytes": size}, [wrote], as_json)


def _follow(chosen: Settings, base: str, *, as_service: bool, allow_wal_race: bool) -> None:
    backup.check_litestream(allow_wal_race=allow_wal_race)
    base, name = backup.locate(base), _replica_name(chosen)
    if name is None or not chosen.database.exists():
        raise NotFound(f"There is nothing in {chosen.state_dir} to back up. Run `swb up` first.")
    replica = backup.replica_of(base, name)
    if as_service:
        args = ["--follow", base, *(["--allow-wal-race"] if allow_wal_race else [])]
        manager, follower = service.manager(), agentd_service.backup_service(chosen, args)
        manager.stop(follower)
        with backup.sole_follower(chosen.database):
            pass  # If another holds the lock, say so now. The service would fail unseen.
        manager.start(follower)
        calls.say(f"Replicating to {replica}", f"Its log: {manager.logs(follower)}")
        return
    logging.basicConfig(format="swb: %(message)s")
    _exit_on_signals(0)
    with backup.sole_follower(chosen.database) as lock:
        calls.say(f"Replicating to {replica}")
        backup.follow(chosen.database, replica, lock.fileno())


def _exit_on_signals(status: int | str) -> None:
    """By an exception, so that drafts are deleted and Litestream is ended."""
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit(status))


def _replica_name(chosen: Settings) -> str | None:
    """The host's id. Its name may change, or pass to the host that replaces it."""
    has_key = (chosen.state_dir / "key").exists()
    return state.host_key(chosen.state_dir).host if has_key else None
