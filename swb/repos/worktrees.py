"""Git worktrees that swb makes, in a folder beside the repository."""

import subprocess
from pathlib import Path

from swb.protocol.errors import InvalidArgument
from swb.repos.checkouts import find_checkout

GIT_TIMEOUT_S = 300


def _git(folder: Path, *arguments: str) -> str | None:
    """Gives git's complaint, if it fails."""
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=GIT_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return done.stderr.strip() if done.returncode else None


def create(folder: Path, label: str) -> tuple[Path, str]:
    """Gives the worktree and its branch. A label that was used before gets back the same ones."""
    checkout = find_checkout(str(folder))
    if checkout is None:
        raise InvalidArgument(f"{folder} is in no git repository, so it can have no worktree.")
    root, branch = Path(checkout.root), f"swb/{label}"
    worktree = Path(f"{root}.worktrees", label)
    if not worktree.exists():
        is_new = _git(root, "rev-parse", "--verify", f"refs/heads/{branch}") is not None
        where = ["-b", branch, str(worktree), "HEAD"] if is_new else ["-f", str(worktree), branch]
        if complaint := _git(root, "worktree", "add", *where):
            raise InvalidArgument(f"Can't make a worktree of {root}: {complaint}")
    return worktree, branch


def remove_if_clean(worktree: Path) -> str:
    """Work that is not committed stays where it is, and commits that are not merged stay too."""
    root, branch = worktree.parent.with_suffix(""), f"swb/{worktree.name}"
    if worktree.exists() and _git(worktree, "symbolic-ref", "HEAD") is not None:
        # Commits made with no branch checked out would go with it.
        return f"Its worktree is on no branch, so it is kept: {worktree}"
    if worktree.exists() and _git(root, "worktree", "remove", str(worktree)) is not None:
        return f"Its worktree has changes that are not committed, so it is kept: {worktree}"
    if _git(root, "branch", "--delete", branch) is None:
        return "It left no commits to merge."
    return f"Its commits are on the branch {branch}."
