"""The files that `--get` brings back: finding them there, and putting them in place here.

The host that ran the command has no power over the caller's. So each name that it sends is checked
again, against the caller's own globs. All of this blocks.
"""

import filecmp
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from swb.protocol.errors import Forbidden, InvalidArgument, TooLarge
from swb.protocol.limits import MIB
from swb.protocol.text import one_line
from swb.repos.cache import file_version

MAX_GLOBS, MAX_GLOB_LENGTH = 64, 4096
MAX_FILES = 100_000
MAX_BYTES = 10 * 1024 * MIB

# What is left to match of each glob. An empty one has matched a folder, and so all that is in it.
Rest = frozenset[tuple[str, ...]]


def parse(globs: Iterable[str]) -> Rest:
    found = set()
    for glob in globs:
        parts = [part for part in glob.split("/") if part not in ("", ".")]
        is_outside = glob.startswith(("/", "~/"))
        if is_outside or not 0 < len(glob) <= MAX_GLOB_LENGTH or not all(map(_is_safe, parts)):
            raise InvalidArgument(
                f"--get can't take {one_line(glob)!r}. Give a path or glob inside this folder, "
                "and outside .git."
            )
        while parts[-2:] == ["**", "**"]:
            parts.pop()
        found.add((*parts[:-1], "*") if parts[-1:] == ["**"] else tuple(parts))
    if len(found) > MAX_GLOBS:
        raise TooLarge(f"--get takes {MAX_GLOBS} globs at most. Quote them, so the shell doesn't.")
    return frozenset(found)


def _is_safe(name: str) -> bool:
    # Some file systems ignore case, invisible characters or a final dot, or have short names.
    plain = "".join(filter(str.isprintable, name)).lower().rstrip(". ")
    return name not in ("", ".", "..") and "\0" not in name and plain not in (".git", "git~1")


def _enter(rest: Rest, name: str) -> Rest:
    """What is left to match below `name`."""
    left: set[tuple[str, ...]] = set()
    for glob in rest if _is_safe(name) else ():
        while glob[:1] == ("**",):
            if not name.startswith("."):
                left.add(glob)
            glob = glob[1:]
        if not glob or _matches(name, glob[0]):
            left.add(glob[1:])
    return frozenset(left)


def _matches(name: str, part: str) -> bool:
    """As in a shell, no wildcard matches a leading dot."""
    return name == part or (
        name.startswith(".") == part.startswith(".") and fnmatchcase(name, part)
    )


def find(folder: Path, globs: Rest) -> Iterator[str]:
    """Everything but folders that the globs match, by its path from `folder`. Follows no link."""
    waiting, found = [("", globs)] if globs else [], 0
    while waiting:
        way, rest = waiting.pop()
        try:
            entries = sorted(os.scandir(folder / way), key=lambda entry: entry.name)
        except FileNotFoundError:
            continue
        for entry in entries:
            if not (left := _enter(rest, entry.name)):
                continue
            if entry.is_dir(follow_symlinks=False):
                waiting.append((f"{way}{entry.name}/", left))
            elif () in left:
                if (found := found + 1) > MAX_FILES:
                    raise TooLarge(f"--get matches over {MAX_FILES:,} files. Narrow it.")
                yield way + entry.name


def versions(folder: Path, globs: Rest) -> dict[str, object]:
    return {path: file_version(f"{folder}/{path}") for path in find(folder, globs)}


class Destination:
    """The caller's folder. Make it before the snapshot, so that it notices every later edit."""

    def __init__(self, folder: Path, globs: Rest, host_name: str) -> None:
        self._folder = folder
        self._globs = globs
        self._host_name = host_name
        self._versions = versions(folder, globs)

    def place(
        self, draft: Path, path: str, *, is_executable: bool, age_ms: int | None
    ) -> str | None:
        """Put a copy of `draft` at `path`. If that must stay, gives what was added to the name.

        `age_ms` is for a file that the command didn't write. If ours is newer, this gives None.
        """
        rest = self._globs
        for name in path.split("/"):
            rest = _enter(rest, name)
        if () not in rest:
            raise Forbidden(f"{self._host_name} sent a file that --get didn't ask for: {path!r}.")
        target = self._folder / path
        self._make_folders(Path(path).parent)
        is_same = is_plain(target) and filecmp.cmp(draft, target, shallow=False)
        must_stay, ending = self._is_newer(target, path, age_ms), ""
        if is_same and (must_stay or is_executable == bool(target.stat().st_mode & 0o100)):
            return ""
        if must_stay and age_ms is not None:
            return None
        if must_stay:
            endings = (f".from-{self._host_name}{f'-{n}' * (n > 1)}" for n in count(1))
            ending = next(each for each in endings if not os.path.lexists(f"{target}{each}"))
        self._write(draft, Path(f"{target}{ending}"), is_executable)
        return ending

    def _make_folders(self, way: Path) -> None:
        folder = self._folder
        for name in way.parts:
            mode, folder = stat.S_IMODE(folder.stat().st_mode), folder / name
            if folder.is_symlink():
                raise OSError(0, f"{name} is a link here, which could lead out of this folder")
            if not folder.is_dir():
                folder.mkdir()
                folder.chmod(mode)  # agentd's umask is stricter than a person's.

    def _is_newer(self, target: Path, path: str, age_ms: int | None) -> bool:
        """Whether what is here must stay. A warm copy may hold a file from long ago."""
        if not os.path.lexists(target):
            return False
        if not is_plain(target) or file_version(str(target)) != self._versions.get(path):
            return True
        return age_ms is not None and (time.time() - target.stat().st_ctime) * 1000 < age_ms

    def _write(self, draft: Path, target: Path, is_executable: bool) -> None:
        mode = target.stat().st_mode & 0o666 if target.exists() else 0o644
        mode &= target.parent.stat().st_mode | 0o600
        descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=".swb-get-")
        try:
            os.fchmod(descriptor, mode | (mode & 0o444) >> 2 if is_executable else mode)
            shutil.copyfile(draft, name)
            Path(name).replace(target)
        finally:
            os.close(descriptor)
            Path(name).unlink(missing_ok=True)


def is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()
