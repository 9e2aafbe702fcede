"""What `swb uninstall --all` does beyond unwiring: it leaves the mesh, and ends what swb runs."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from swb.machine import agentd_service, requests
from swb.machine.service import Manager
from swb.machine.units import STOP_TIMEOUT_S, Service
from swb.protocol.errors import SwbError, Unreachable
from swb.settings import Settings
from swb.system import processes
from swb.thin.connection import broker, connect_or_start

ANSWER_S = 60


def has_members(settings: Settings) -> bool:
    """From the file that agentd keeps, so that a host in no mesh needn't be started to ask."""
    with suppress(OSError):
        return (settings.state_dir / "members.json").read_text() != "[]"
    return False


def leave_mesh(settings: Settings) -> str | None:
    """Gives what is left to do, if no member has heard."""
    by_hand = f"To leave the mesh, run `swb hosts remove {settings.host}` on a member."
    # The agentd at a broker's URL may be another host's, and that host would leave.
    environ = {name: value for name, value in os.environ.items() if name != "SWB_BROKER_URL"}
    if broker(environ):
        return f"config.toml names a broker, which may be another host. {by_hand}"
    (settings.state_dir / "down").unlink(missing_ok=True)
    try:
        requests.ask(partial(connect_or_start, environ, ANSWER_S), "POST", "/v1/host_leave")
    except Unreachable as error:
        return str(error)
    except SwbError as error:
        return f"{error} {by_hand}"
    return None


def services(settings: Settings, manager: Manager) -> list[Service]:
    """Those that are installed for this state folder, with agentd's last."""
    workers = []
    for profile in sorted(settings.state_dir.glob("workers/worker-*/profile.json")):
        with suppress(OSError, ValueError, KeyError):
            name = json.loads(profile.read_bytes())["name"]
            workers.append(Service(f"swb-worker-{name}", "", [], profile.parent))
    ours = [agentd_service.backup_service(settings), agentd_service.agentd_service(settings)]
    return [each for each in [*workers, *ours] if manager.is_installed(each)]


def end_workers(settings: Settings) -> None:
    """Teammates outlive agentd, and would wait for it for ever."""
    for pid in _worker_pids(settings):
        processes.end(pid, STOP_TIMEOUT_S)


def _worker_pids(settings: Settings) -> Iterator[int]:
    locks = list(settings.state_dir.glob("workers/worker-*/lock"))
    for pid in processes.with_argument("worker") if locks else ():
        if any(processes.has_open(pid, lock) for lock in locks):
            yield pid
