"""Starts agentd for a client that finds none. If clients race, agentd's lock leaves one."""

import os
import subprocess
import time
from collections.abc import Mapping

from swb.system import installation
from swb.system.environment import SESSION_VARIABLES, harness_prefixes, state_dir
from swb.thin.connection import Connection, NoDaemon, NotRunning
from swb.thin.mounts import is_mounted, settle

# Long enough to rebuild a large store's tables after an upgrade.
START_S = 120
# agentd's exit code when another one holds the lock is 0 only with this flag.
SERVE = ("serve", "--unless-running")
# agentd outlives the session that happened to start it, so it must not get that session's
# identity, its choice of tools, or its harness's tokens and logins.
NOT_INHERITED = (*SESSION_VARIABLES, "SWB_CHANNEL", *harness_prefixes())


def spawn(environ: Mapping[str, str], *, asked: bool = False) -> "subprocess.Popen[bytes]":
    """Start agentd in the background, without waiting for it."""
    settle(environ)
    folder = os.path.abspath(state_dir(environ))
    if os.path.exists(f"{folder}/down"):
        raise NoDaemon("agentd was stopped with `swb down`. Start it with `swb up`.")
    # A container that shares its host's state folder must not start a second agentd on it.
    if not asked and is_mounted(os.path.realpath(folder)):
        raise NoDaemon(
            f"agentd is not running, and {folder} is mounted from elsewhere. Run `swb up` on the "
            "host that it belongs to, or here if it is this container's own. Docker Desktop passes "
            "no socket through: there, use a token from `swb token create`."
        )
    kept = {k: v for k, v in environ.items() if not k.startswith(NOT_INHERITED)}
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        with open(f"{folder}/agentd.log", "ab") as log:
            return subprocess.Popen(
                [*installation.command(), *SERVE],
                env={**kept, "SWB_STATE_DIR": folder},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    except OSError as error:
        raise NoDaemon(f"Can't start agentd: {error}. Check SWB_STATE_DIR.") from None


def start(
    environ: Mapping[str, str], timeout_s: float | None, *, asked: bool = False
) -> Connection:
    """`asked` says that a person wants it started, and not just a command that found none."""
    process, deadline = spawn(environ, asked=asked), time.monotonic() + START_S
    log = f"{state_dir(environ)}/agentd.log"
    look_again_at = time.monotonic() + 3
    while time.monotonic() < deadline:
        try:
            return Connection(environ, timeout_s)
        except NotRunning:
            time.sleep(0.02)
        if process.poll():
            with open(log, errors="replace") as file:
                reason = file.read()[-2000:].strip().rpartition("\n")[2]
            raise NoDaemon(f"agentd failed to start: {reason.removeprefix('swb: ')} (see {log})")
        # The one that held the lock may have been on its way out.
        if process.returncode == 0 and time.monotonic() > look_again_at:
            process, look_again_at = spawn(environ, asked=asked), time.monotonic() + 3
    raise NoDaemon(f"agentd did not start within {START_S} s. See {log}.")
