"""Git worktrees that swb makes, in a folder beside the repository."""

from pathlib import Path

from swb.protocol.errors import InvalidArgument
from swb.protocol.text import one_line
from swb.repos import git

# Folders that a tool can make again. Others say so with one of the files in CACHE_MARKS.
CACHES = {"__pycache__", "node_modules"}
CACHE_MARKS = ("CACHEDIR.TAG", "pyvenv.cfg")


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


def _unsaved(worktree: Path) -> list[str]:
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
    return [line[3:] for line in lines if line[:2] != "!!" or not _is_cache(worktree, line[3:])]


def _is_cache(worktree: Path, name: str) -> bool:
    folders = [Path(name), *Path(name).parents[:-1]]
    return any(
        folder.name in CACHES or any((worktree / folder / mark).exists() for mark in CACHE_MARKS)
        for folder in folders
    )
