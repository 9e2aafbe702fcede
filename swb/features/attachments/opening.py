"""Opening a file to attach, within what a session may read without its harness asking.

`swb install` lets a session send mail unasked, and Codex then runs the command outside its sandbox.
So this is all that stands between a session and any file of its user's. Every call blocks.
"""

import os
import stat
import tempfile
import time
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from swb.protocol.errors import Forbidden, InvalidArgument, NotFound
from swb.protocol.text import one_line, printable
from swb.repos import worktrees
from swb.repos.git import GitFailed
from swb.repos.ignoring import is_ignored
from swb.system.meshes import Meshes

_CHECKOUT_MARKS = (".git", ".jj", ".hg")
# A start time is rounded to a clock tick, and a file's time may lag the clock.
_MARGIN_S = 2
_ASSUMED_AGE_S = 3600
# Without O_NONBLOCK, opening a named pipe would wait for a writer.
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW


class Bounds(Struct):
    """What is known of a session, to tell which files are its own."""

    checkout: str | None
    state_dir: str
    started_s: float | None = None  # Since the epoch, if its process is watched.
    session_id: str = ""
    other_session_ids: set[str] = set()


def open_file(typed: str, cwd: str, bounds: Bounds | None) -> BinaryIO:
    """`bounds` is None for a person, or for a command that the harness has asked about."""
    shown = repr(printable(one_line(typed, 200)))
    if not (typed.startswith("/") or cwd):
        raise InvalidArgument(f"Give the whole path of {shown}: this session's folder isn't known.")
    try:
        path = Path(os.path.realpath(Path(cwd, typed)))
        # Where it is comes first, so that a refusal doesn't tell whether the file exists.
        if bounds and (why := _objection_to_place(path, bounds)):
            raise _refusal(shown, why)
        descriptor = _open_without_links(path) if bounds else os.open(path, _READ)
    except FileNotFoundError:
        raise NotFound(f"There is no file {shown} to attach.") from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InvalidArgument(f"Can't read {shown}: {reason}.") from None
    try:
        facts = os.fstat(descriptor)
        if not stat.S_ISREG(facts.st_mode):
            remedy = "Pack it with tar" if stat.S_ISDIR(facts.st_mode) else "Save it to a file"
            raise InvalidArgument(f"{shown} is not an ordinary file. {remedy}, and attach that.")
        if bounds and (why := _objection_to_file(path, facts, bounds)):
            raise _refusal(shown, why)
    except BaseException:
        os.close(descriptor)
        raise
    return os.fdopen(descriptor, "rb")


def _refusal(shown: str, why: str) -> Forbidden:
    return Forbidden(
        f"Nothing was sent, because {shown} {why}. Unasked, a session attaches only unignored "
        "files of its own checkout, and temporary files that it made. If your user wants this one "
        "sent, run `swb upload FILE`, which your harness asks about, and attach what that prints."
    )


def _own_checkout(path: Path, bounds: Bounds) -> Path | None:
    """A repository of dotfiles makes a checkout of the whole home folder, which doesn't count."""
    root = Path(bounds.checkout or "/")
    return (
        root
        if path.is_relative_to(root) and not Path.home().resolve().is_relative_to(root)
        else None
    )


def _objection_to_place(path: Path, bounds: Bounds) -> str | None:
    state_dir = Path(bounds.state_dir).resolve()
    if root := _own_checkout(path, bounds):
        inside = path.relative_to(root)
        if path.is_relative_to(state_dir) and not root.is_relative_to(state_dir):
            return "is one of swb's own files"
        if Meshes(os.environ).other_than(bounds.state_dir, str(path)):
            return "is in a folder of another mesh"
        if any(part.lower() in _CHECKOUT_MARKS for part in inside.parts):
            return "is one of the repository's own files"
        try:
            root = worktrees.holding(root, path)
            return "is ignored by git" if is_ignored(root, path.relative_to(root)) else None
        except GitFailed as error:
            return f"may be ignored ({one_line(str(error), 200).rstrip('.')})"
    # The nearest of these decides, since TMPDIR may be in the home folder, and a home in /tmp.
    private = (state_dir, Path.home().resolve())
    folders = [Path(each).resolve() for each in ("/tmp", "/var/tmp", tempfile.gettempdir())]
    temporary = next((each for each in path.parents if each in (*folders, *private)), None)
    if temporary is None or temporary in private:
        return "is outside this session's checkout"
    inside = path.relative_to(temporary)
    above = [temporary / each for each in inside.parents[:-1]]
    if any((folder / mark).exists() for folder in above for mark in _CHECKOUT_MARKS):
        return "is in another checkout"
    if any(part.startswith(".") or part in bounds.other_session_ids for part in inside.parts):
        return "is hidden, or another session's"
    return None


def _objection_to_file(path: Path, facts: os.stat_result, bounds: Bounds) -> str | None:
    if facts.st_nlink > 1:
        return "has a second name (a hard link), which may be anywhere"
    if _own_checkout(path, bounds):
        return None
    if facts.st_uid != os.getuid():
        return "is another user's"
    if bounds.session_id in path.parts:  # As in the scratch folder that Claude Code gives it.
        return None
    if facts.st_ctime < (bounds.started_s or time.time() - _ASSUMED_AGE_S) - _MARGIN_S:
        return "is older than this session"
    # Programs keep tickets and keys in temporary files that only their owner may read.
    if not facts.st_mode & (stat.S_IRGRP | stat.S_IROTH):
        return "is private, and may be another program's"
    return None


def _open_without_links(path: Path) -> int:
    """Fails if any part of the path has become a link since it was resolved."""
    folder = os.open("/", os.O_RDONLY)
    try:
        for part in path.parts[1:-1]:
            folder, outer = os.open(part, _READ | os.O_DIRECTORY, dir_fd=folder), folder
            os.close(outer)
        return os.open(path.name or ".", _READ, dir_fd=folder)
    finally:
        os.close(folder)
