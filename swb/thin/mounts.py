"""A state folder that may be another machine's. A hook loads this only if the socket fails."""

import json
import os
import socket
import subprocess
from collections.abc import Mapping

from swb.system import installation
from swb.system.environment import machine_name, state_dir
from swb.thin.connection import socket_path

DOCKER_HOST = "host.docker.internal"


def settle(environ: Mapping[str, str]) -> None:
    """Run `occupancy.settle`, which needs packages, if the folder was last used by another name."""
    if _note(state_dir(environ)).get("machine", machine_name()) != machine_name():
        command = [*installation.command(), "settle"]
        subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True)


def docker_host(environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The URL and token of the host's agentd, in a container that can't use its mounted socket.

    Docker Desktop's containers run in a virtual machine, which sees the host's files but not its
    sockets. It passes this name on to the host's loopback.
    """
    folder = state_dir(environ)
    note = _note(folder)
    if not note.get("port") or note.get("machine") == machine_name():
        return None
    with socket.socket(socket.AF_UNIX) as probe:
        if not is_mounted(os.path.realpath(folder)) or not probe.connect_ex(socket_path(folder)):
            return None
    try:
        socket.getaddrinfo(DOCKER_HOST, None)
        with open(f"{folder}/token") as token:
            return f"http://{DOCKER_HOST}:{note['port']}", token.read().strip()
    except OSError:
        return None


def _note(folder: str) -> dict[str, object]:
    """`occupancy.Note`, which the thin client can't import."""
    try:
        with open(f"{folder}/agentd.json", "rb") as file:
            return dict(json.load(file))
    except (OSError, ValueError, TypeError):
        return {}


def is_mounted(folder: str) -> bool:
    # os.path.ismount misses a bind mount within one file system.
    try:
        with open("/proc/self/mountinfo", errors="surrogateescape") as table:
            mounts = {line.split(" ")[4].replace(r"\040", " ") for line in table}
    except OSError:  # Containers run Linux.
        return False
    return folder in mounts or f"{folder}/agentd.sock" in mounts
