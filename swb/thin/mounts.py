"""A state folder that may be another machine's. A hook loads this only if the socket fails."""

import json
import subprocess
from collections.abc import Mapping

from swb.system import installation
from swb.system.environment import machine_name, state_dir


def settle(environ: Mapping[str, str]) -> None:
    """Run `occupancy.settle`, which needs packages, if the folder was last used by another name."""
    if _note(state_dir(environ)).get("machine", machine_name()) != machine_name():
        command = [*installation.command(), "settle"]
        subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True)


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
