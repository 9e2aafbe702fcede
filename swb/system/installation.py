"""Which copy of swb this is, and the path that will lead to its next version too.

Homebrew, Nix and mise give each version a folder of its own, and move a link at an upgrade. So
what outlives this process names that link, and never `sys.executable`.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Resolved now, since the links in these paths may move while this process runs.
PACKAGES = str(Path(__file__).parents[2].resolve())
PYTHON = str(Path(sys.executable).parent.resolve() / Path(sys.executable).name)
_STARTED_AS = Path(sys.argv[0]).absolute() if Path(sys.argv[0]).name == "swb" else None

LAUNCHER_FOLDER = ".local/share/swb/bin"  # Below the home folder. See `launcher.py`.
# Where installers put their links. A desktop's PATH has none of these.
_USUAL_FOLDERS = (
    *("~/.local/bin", "/opt/homebrew/bin", "/home/linuxbrew/.linuxbrew/bin", "/usr/local/bin"),
    *("~/.nix-profile/bin", "/etc/profiles/per-user/$USER/bin", "/run/current-system/sw/bin"),
)
_OF_ONE_VERSION = re.compile(r"/nix/store/|\d\.\d")
_LOCATE_S = 30


def command() -> list[str]:
    """How to start swb again. Under Nix, `sys.executable` alone can't import it."""
    if _STARTED_AS and os.access(_STARTED_AS, os.X_OK):
        return [str(_STARTED_AS)]
    return [sys.executable, "-P", "-m", "swb"]


def find_program() -> str | None:
    """The `swb` command that runs this copy, by the path most likely to survive an upgrade."""
    ours = _STARTED_AS.resolve() if _STARTED_AS else None

    def risk(path: Path) -> tuple[bool, bool]:
        return bool(_OF_ONE_VERSION.search(str(path))), path == path.resolve()

    found = [path for path in dict.fromkeys(_candidates()) if _is_program(path)]
    for path in sorted(found, key=risk):
        if path.resolve() == ours or _packages_of(path) == PACKAGES:
            return str(path)
    return None


def _candidates() -> Iterator[Path]:
    beside_python = Path(sys.executable).with_name("swb")
    usual = [Path(os.path.expandvars(folder)).expanduser() for folder in _USUAL_FOLDERS]
    on_path = [Path(folder, "swb") for folder in os.get_exec_path()]
    direct = [_STARTED_AS or beside_python, *on_path, *(folder / "swb" for folder in usual)]
    # `mise activate` puts one version's folder on PATH, and keeps a link beside that folder.
    for folder in direct[0].parents[1:-1]:
        for link in ("latest", "current"):
            yield folder.with_name(link) / direct[0].relative_to(folder)
    yield from (path for path in [*direct, beside_python] if path.is_absolute())


def _is_program(path: Path) -> bool:
    # The launcher leads to whichever swb was installed last, so it can't stand for this one.
    is_launcher = path.parent.match(LAUNCHER_FOLDER)
    return os.access(path, os.X_OK) and path.is_file() and not is_launcher


def _packages_of(program: Path) -> str:
    """Only running it can tell, as it may be a wrapper script or a version manager's shim."""
    try:
        done = subprocess.run(
            [program, "locate"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_LOCATE_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return os.fsdecode(done.stdout)
