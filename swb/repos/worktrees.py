"""Where swb puts git worktrees, and when it may remove them."""

import os
from pathlib import Path

from msgspec import Struct

from swb.protocol.errors import InvalidArgument
from swb.protocol.text import one_line
from swb.repos import git
from swb.system.files import write_atomically

INSIDE = ".swb/worktrees"
# Folders that a tool can make again. Others say so with one of the files in CACHE_MARKS.
CACHES = {"__pycache__", "node_modules"}
CACHE_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")


class Worktree(Struct, frozen=True):
    """Where a snapshot was opened."""

    path: str
    branch: str
    commit: str
    """The snapshot's, which has the uncommitted changes too."""


def inside(folder: Path, label: str) -> Path:
    """A place that a harness which works in `folder` may write, and that git ignores."""
    parent = folder.resolve() / INSIDE
    if parent.resolve() != parent:
        raise InvalidArgument(f"{parent} is behind a symbolic link. Remove the link.")
    parent.mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(parent / ".gitignore"):
        write_atomically(parent / ".gitignore", b"*\n", 0o644)
    return parent / label


def holding(root: Path, path: Path) -> Path:
    """The worktree that `inside` placed in a checkout and that has a path, or else the checkout."""
    for folder in path.parents:
        is_placed = folder.is_relative_to(root) and folder.parent.match(INSIDE)
        if is_placed and (folder / ".git").is_file():
            return folder
    return root


def create(folder: Path, label: str) -> tuple[Path, str]:
    """Gives the worktree and its branch. A label that was used before gets back the same ones."""
    try:
        root = Path(git.run(folder, "rev-parse", "--show-toplevel").removesuffix("\n"))
    except git.GitFailed as error:
        raise InvalidArgument(
            f"{folder} is in no git repository that swb can make a worktree of. {error}"
        ) from None
    branch = f"swb/{label}"
    worktree = Path(f"{root}.worktrees", label)
    if not worktree.exists():
        is_old = git.succeeds(root, "rev-parse", "--verify", f"refs/heads/{branch}")
        where = ["-f", str(worktree), branch] if is_old else ["-b", branch, str(worktree), "HEAD"]
        # Files are written from inside it, since its config may name filters that apply only there.
        git.run(root, "worktree", "add", "--no-checkout", *where)
        try:
            git.run(worktree, "reset", "--hard", "--no-recurse-submodules")
        except git.GitFailed:
            git.succeeds(root, "worktree", "remove", "--force", str(worktree))
            raise
    return worktree, branch


def remove_if_clean(worktree: Path) -> str:
    """Work that is not committed stays where it is, and commits that are not merged stay too."""
    root, branch = worktree.parent.with_suffix(""), f"swb/{worktree.name}"
    if worktree.exists() and not git.succeeds(worktree, "symbolic-ref", "HEAD"):
        # Commits made with no branch checked out would go with it.
        return f"Its worktree is on no branch, so it is kept: {worktree}"
    if worktree.exists() and (files := _unsaved(worktree)):
        some = one_line(", ".join(files), 200)
        return f"Its worktree has files that are not committed ({some}), so it is kept: {worktree}"
    if worktree.exists() and not git.succeeds(worktree, "worktree", "remove", str(worktree)):
        return f"git would not remove its worktree, so it is kept: {worktree}"
    if git.succeeds(root, "branch", "--delete", branch):
        return "It left no commits to merge."
    return f"Its commits are on the branch {branch}."


def what_no_snapshot_holds(worktree: Path) -> str | None:
    if ignored := _unsaved(worktree, only="!!"):
        return f"ignored files ({one_line(', '.join(ignored))})"
    entries = git.run(worktree, "ls-files", "--stage", "-z").split("\0")
    folders = [worktree / each.partition("\t")[2] for each in entries if each.startswith("160000")]
    if any(folder.is_dir() and any(folder.iterdir()) for folder in folders):
        return "files in submodules"
    return None


def _unsaved(worktree: Path, only: str = "") -> list[str]:
    """Changed, new and ignored files. git itself would delete the ignored ones without a word."""
    options = (
        "--porcelain",
        "-z",
        "--no-renames",
        "--untracked-files=normal",
        "--ignored=matching",
        # Looking inside one would run its filters. git removes no worktree that has one.
        "--ignore-submodules=dirty",
    )
    lines = git.run(worktree, "status", *options).split("\0")[:-1]
    lines = [line for line in lines if line.startswith(only)]
    return [line[3:] for line in lines if line[:2] != "!!" or not _is_cache(worktree, line[3:])]


def _is_cache(worktree: Path, name: str) -> bool:
    folders = [Path(name), *Path(name).parents[:-1]]
    return any(
        folder.name in CACHES or any((worktree / folder / mark).exists() for mark in CACHE_MARKS)
        for folder in folders
    )
