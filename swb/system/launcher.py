"""The launcher: a small shell script named `swb`, at the same place below every home folder.

Harness settings and service units name only the launcher, so they can be shared between machines.
All that is particular to one machine is in the script: where swb is installed, and which state
folder each harness uses. It is generated from `launcher.json`, which lies above it.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from shlex import quote

import msgspec
from msgspec import Struct

from swb.protocol.errors import DaemonFailed
from swb.system import installation
from swb.system.files import write_atomically

SHELL_WORD = f"~/{installation.LAUNCHER_FOLDER}/swb"
# Machines that share a home may each have swb in another place.
_MOST_INSTALLATIONS = 8

# Not a script file, which Python would take longer to open, and would compile at each start.
_START = "import sys; sys.path.append(sys.argv.pop(1)); from swb.thin.start import main; main()"
_HEADER = "# Harnesses and services start swb with this. `swb up` and `swb install` rewrite it."
_FOOTER = """\
[ "$(command -v swb)" -ef "$0" ] || exec swb "$@"
exit 127
"""


class Installation(Struct):
    program: str | None  # None if it has no `swb` command, as in a bare checkout.
    target: str  # What `program` led to when the rest was noted.
    python: str
    packages: str

    @classmethod
    def of_this_process(cls, program: str | None) -> "Installation":
        target = os.path.realpath(program) if program else ""
        return cls(program, target, installation.PYTHON, installation.PACKAGES)


class Wiring(Struct):
    """One settings folder of one harness."""

    harness: str
    folder: str
    moved_by: str  # If it is not the usual folder: a shell word that gives it, such as `$ACME/`.
    state_dir: str  # Empty for the default.
    offered: dict[str, list[str]]  # By file: the entries that swb has put there at some time.


class Launcher(Struct):
    installations: list[Installation] = []  # The latest first.
    wirings: list[Wiring] = []
    made_below: str = ""  # The nearest folder that was there before swb's own.

    def wiring(self, harness: str, folder: Path) -> Wiring | None:
        found = (w for w in self.wirings if (w.harness, w.folder) == (harness, str(folder)))
        return next(found, None)

    def prefer(self, latest: Installation) -> None:
        others = [other for other in self.installations if other.program != latest.program]
        self.installations = [latest, *others][:_MOST_INSTALLATIONS]

    def script(self) -> str:
        # macOS's /bin/sh runs bash, which takes longer to start than its dash.
        shell = "/bin/dash" if os.uname().sysname == "Darwin" and _has_dash() else "/bin/sh"
        starts = [line for each in self.installations for line in _start(each)]
        return "\n".join([f"#!{shell}", _HEADER, *self._state_dirs(), *starts, _FOOTER])

    def _state_dirs(self) -> Iterator[str]:
        for harness in sorted({each.harness for each in self.wirings if each.state_dir}):
            wirings = [each for each in self.wirings if each.harness == harness]
            # A harness may keep its folder's variable from its MCP servers, so one is the default.
            usual = next((each for each in wirings if not each.moved_by), wirings[-1])
            moved = [each for each in wirings if each is not usual]
            yield f'if [ "$2" != {harness} ]; then :'
            for each in moved:
                yield f'elif [ "{each.moved_by}" -ef {quote(each.folder)} ]; then {_export(each)}'
            yield f"else {_export(usual)}; fi"


def _has_dash() -> bool:
    return os.access("/bin/dash", os.X_OK)


def _export(wiring: Wiring) -> str:
    return f"export SWB_STATE_DIR={quote(wiring.state_dir)}" if wiring.state_dir else ":"


def _start(swb: Installation) -> Iterator[str]:
    """Hooks skip Python's search for packages, for as long as the installation is as noted."""
    python, thin = quote(swb.python), quote(f"{swb.packages}/swb/thin/start.py")
    program = quote(swb.program or "")
    is_as_noted = f"[ -x {python} ] && [ -f {thin} ]"
    if swb.program:
        is_as_noted += f" && [ {program} -ef {quote(swb.target)} ]"
    yield "case $1 in hook | channel | wired-to)"
    yield f"    {is_as_noted} &&"
    yield f"        exec {python} -I -S -Xutf8 -c {quote(_START)} \\"
    yield f'            {quote(swb.packages)} {program} "$@"'
    yield "esac"
    if swb.program:
        yield f'[ -x {program} ] && exec {program} "$@"'
    else:
        yield f'{is_as_noted} && exec {python} -P -m swb "$@"'


def path(home: Path | None = None) -> Path:
    return (home or Path.home()) / installation.LAUNCHER_FOLDER / "swb"


def folder(home: Path | None = None) -> Path:
    return path(home).parents[1]


def load(home: Path | None = None) -> Launcher:
    with suppress(OSError, ValueError):
        # Not msgspec's JSON, which refuses a path that isn't UTF-8.
        return msgspec.convert(json.loads((folder(home) / "launcher.json").read_bytes()), Launcher)
    return Launcher()


def save(launcher: Launcher, home: Path | None = None) -> None:
    if not launcher.made_below:
        launcher.made_below = str(next(each for each in folder(home).parents if each.exists()))
    path(home).parent.mkdir(parents=True, exist_ok=True)
    record = json.dumps(msgspec.to_builtins(launcher), indent=2)
    write_atomically(folder(home) / "launcher.json", record.encode())
    write_atomically(path(home), os.fsencode(launcher.script()), 0o700)


def install(home: Path | None = None) -> Path:
    """Make the launcher start this copy of swb."""
    launcher = load(home)
    launcher.prefer(Installation.of_this_process(installation.find_program()))
    try:
        save(launcher, home)
    except OSError as error:
        problem = f"{folder(home)} can't be written ({error.strerror}). Correct that."
        raise DaemonFailed(problem) from None
    return path(home)


def refresh(program: str) -> None:
    """After an upgrade, note where `program` leads now. Until then hooks work, but more slowly."""
    launcher, now = load(), Installation.of_this_process(program)
    for place, noted in enumerate(launcher.installations):
        if noted.program == program and noted != now:
            launcher.installations[place] = now
            save(launcher)


def remove_if_unused() -> None:
    launcher = load()
    if launcher.wirings or any(folder().glob("services*/*")):
        return
    path().unlink(missing_ok=True)
    (folder() / "launcher.json").unlink(missing_ok=True)
    with suppress(OSError):  # A folder that holds anything else stays.
        for empty in [*folder().glob("services*"), *path().parents]:
            if not launcher.made_below or str(empty) == launcher.made_below:
                break
            empty.rmdir()
