"""Where a working tree's git folder is, and how its disk spells names. Every call may block."""

# Paths are plain text here, because pathlib is too slow for what runs before every edit.
# ruff: noqa: PTH113, PTH116, PTH118, PTH123, PTH208

import errno
import os
import stat
import unicodedata

from swb.protocol import secrets
from swb.repos import git

# Where a working tree keeps its repository: git's usual place, a bare layout's, and jj's.
_HIDDEN_FOLDERS = ("/.git", "/.bare", "/.jj/repo/store/git")


def git_folder_of(root: str) -> str | None:
    """What `--git-dir` takes, if `root` is the top of a working tree. Raises if that is unknown."""
    dot_git = f"{root}/.git"
    # Sandboxes leave empty folders and devices of this name.
    if (mode := _mode(dot_git)) and (stat.S_ISREG(mode) or _mode(f"{dot_git}/HEAD")):
        return dot_git
    return _behind_jj(root) if os.access(f"{root}/.jj/repo", os.F_OK) else None


def _mode(path: str) -> int:
    try:
        return os.stat(path).st_mode
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            return 0
        raise


def _behind_jj(root: str) -> str | None:
    """jj is not asked: it may not be on agentd's PATH, and it writes to a repository that it opens.

    Both files hold nothing but a path.
    """
    repo = f"{root}/.jj/repo"
    if os.path.isfile(repo):  # In every workspace but the first.
        repo = os.path.join(f"{root}/.jj", _pointer(repo))
    if not os.path.isfile(target := f"{repo}/store/git_target"):
        return None
    return os.path.realpath(os.path.join(f"{repo}/store", _pointer(target)))


def _pointer(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read(4096).replace(b"\0", b"").strip())


def common_folder(git_folder: str) -> str:
    """The git folder that all of a clone's working trees share."""
    return _resolved(git.ask(git_folder, "rev-parse", "--git-common-dir"))


def own_folder(git_folder: str) -> str:
    """The one that holds a working tree's HEAD."""
    return _resolved(git.ask(git_folder, "rev-parse", "--absolute-git-dir"))


def _resolved(line: str) -> str:
    return true_path(os.path.realpath(os.path.join("/", line.removesuffix("\n"))))


def worktree_of(common: str) -> str:
    """The first working tree of a git folder, or the folder itself if it is bare."""
    return next(
        (common.removesuffix(end) for end in _HIDDEN_FOLDERS if common.endswith(end)), common
    )


def ignores_case(root: str) -> bool:
    """Asks the disk, because `core.ignoreCase` is only what was true of the disk at `git init`."""
    return any(
        os.path.lexists(f"{root}/{name}") and name not in os.listdir(root)
        for name in (".GIT", ".JJ")
    )


def true_path(path: str) -> str:
    """An absolute path as the disk spells it, where that takes other cases and accents too."""
    parent, name = os.path.split(path)
    if not name:
        return path
    parent = true_path(parent)
    others = {name.upper(), name.lower(), unicodedata.normalize("NFC", name), _loose(name)} - {name}
    # Listing a folder costs more, and on macOS may bring up a prompt for that folder.
    if any(os.path.lexists(os.path.join(parent, other)) for other in others):
        try:
            listed = os.listdir(parent)
        except OSError:
            listed = []
        if name not in listed:
            name = next((each for each in listed if _loose(each) == _loose(name)), name)
    return os.path.join(parent, name)


def _loose(name: str) -> str:
    return unicodedata.normalize("NFD", name.casefold())


def loggable(name: str) -> str:
    """A name may hold a secret, or bytes that aren't UTF-8, which JSON can't carry."""
    return secrets.mask(name if name.isascii() else os.fsencode(name).decode(errors="replace"))
