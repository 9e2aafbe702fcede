"""Which files are a checkout's own."""

from pathlib import Path

from swb.repos import git


def is_ignored(root: Path, path: Path) -> bool:
    """A tracked file never is. Raises `GitFailed` for one in a submodule, or in no checkout."""
    # The command's "./" keeps a name that starts with a colon from being read as a pattern.
    return bool(git.ask(str(root / ".git"), "check-ignore", f"./{path}", tree=str(root)))


def top_folder(folder: Path) -> str:
    return git.run(folder, "rev-parse", "--show-toplevel").removesuffix("\n")
