"""Git worktrees that swb makes, in a folder beside the repository."""

from pathlib import Path

from swb.protocol.errors import InvalidArgument
from swb.repos import git
from swb.repos.checkouts import find_checkout


def create(folder: Path, label: str) -> tuple[Path, str]:
    """Gives the worktree and its branch. A label that was used before gets back the same ones."""
    checkout = find_checkout(str(folder))
    if checkout is None:
        raise InvalidArgument(f"{folder} is in no git repository, so it can have no worktree.")
    root, branch = Path(checkout.root), f"swb/{label}"
    worktree = Path(f"{root}.worktrees", label)
    if not worktree.exists():
        is_old = git.succeeds(root, "rev-parse", "--verify", f"refs/heads/{branch}")
        where = ["-f", str(worktree), branch] if is_old else ["-b", branch, str(worktree), "HEAD"]
        git.run(root, "worktree", "add", *where)
    return worktree, branch


def remove_if_clean(worktree: Path) -> str:
    """Work that is not committed stays where it is, and commits that are not merged stay too."""
    root, branch = worktree.parent.with_suffix(""), f"swb/{worktree.name}"
    if worktree.exists() and not git.succeeds(worktree, "symbolic-ref", "HEAD"):
        # Commits made with no branch checked out would go with it.
        return f"Its worktree is on no branch, so it is kept: {worktree}"
    if worktree.exists() and not git.succeeds(root, "worktree", "remove", str(worktree)):
        return f"Its worktree has changes that are not committed, so it is kept: {worktree}"
    if git.succeeds(root, "branch", "--delete", branch):
        return "It left no commits to merge."
    return f"Its commits are on the branch {branch}."
