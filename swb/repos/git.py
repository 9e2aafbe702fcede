"""Running git."""

import subprocess
from pathlib import Path

from swb.protocol.errors import InvalidArgument

TIMEOUT_S = 300


def run(folder: Path, *arguments: str) -> str:
    # This may run unapproved and outside a sandbox, so git must not start a configured monitor.
    command = ["git", "-c", "core.fsmonitor=", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(command, input=b"", capture_output=True, timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InvalidArgument(f"git can't be run: {error}.") from None
    if done.returncode:
        raise InvalidArgument(f"git says: {done.stderr.decode(errors='replace').strip()}.")
    return done.stdout.decode(errors="replace")


def succeeds(folder: Path, *arguments: str) -> bool:
    try:
        run(folder, *arguments)
    except InvalidArgument:
        return False
    return True


def staged_files(folder: Path) -> list[Path]:
    root = Path(run(folder, "rev-parse", "--show-toplevel").removesuffix("\n"))
    # Without renames, a moved file is listed under both its names.
    names = run(root, "diff", "--cached", "--name-only", "--no-renames", "-z")
    return [root / name for name in names.split("\0") if name]
