"""Running git, so that it runs no program that a checkout names.

A checkout may be a stranger's, and swb acts unapproved and outside any sandbox. Every call here
blocks, so agentd makes them on a thread.
"""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from swb.protocol.errors import InvalidArgument

TIMEOUT_S = 300
# For what takes milliseconds unless a file or a disk blocks.
QUESTION_TIMEOUT_S = 10

# A service, or a program started from a desktop, may have little on its PATH.
_USUAL_FOLDERS = (
    "/opt/homebrew/bin", "/usr/local/bin", "~/.nix-profile/bin", "/run/current-system/sw/bin",
    "/usr/bin",
)  # fmt: skip
# Set inside a git hook, from which agentd may have been started. They name that hook's repository.
_OF_ONE_REPOSITORY = {
    "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_COMMON_DIR", "GIT_CONFIG", "GIT_CONFIG_PARAMETERS",
    "GIT_DIR", "GIT_INDEX_FILE", "GIT_NAMESPACE", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX",
    "GIT_SHALLOW_FILE", "GIT_WORK_TREE",
}  # fmt: skip
_RUN_NOTHING = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
# A partial clone fetches an object that it lacks, with whatever command its config gives.
_FETCH_NOTHING = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}


class GitFailed(InvalidArgument):
    pass


def program(name: str) -> str | None:
    folders = [*os.get_exec_path(), *map(os.path.expanduser, _USUAL_FOLDERS)]
    return shutil.which(name, path=os.pathsep.join(filter(os.path.isabs, folders)))


def run(folder: Path, *arguments: str) -> str:
    """Run a command in a working tree. git refuses one that `safe.directory` doesn't allow."""
    where = ["-C", str(folder)]
    env = _environment() | _without_own_programs(where)
    return _run([*where, *arguments], env, TIMEOUT_S).decode(errors="replace")


def succeeds(folder: Path, *arguments: str) -> bool:
    try:
        run(folder, *arguments)
    except GitFailed:
        return False
    return True


def ask(git_folder: str, *arguments: str, tree: str | None = None) -> str:
    """Run a quick command that reads no working file. Exit status 1 means "none", and gives "".

    Naming the git folder lets it read another user's repository. `safe.directory` guards against
    running that user's commands, which these can't do.
    """
    where = ["-C", tree or "/", f"--git-dir={git_folder}", *(["--work-tree=."] if tree else [])]
    return os.fsdecode(_run([*where, *arguments], _environment(), QUESTION_TIMEOUT_S, ok=(0, 1)))


def staged_files(folder: Path) -> list[Path]:
    """In a pre-commit hook, git's variables name the index that is being committed."""

    def run_here(*arguments: str) -> str:
        return _run(["-C", str(folder), *arguments], os.environ, TIMEOUT_S).decode(errors="replace")

    root = Path(run_here("rev-parse", "--show-toplevel").removesuffix("\n"))
    # Without renames, a moved file is listed under both its names.
    options = ("--cached", "--name-only", "--no-renames", "--no-relative", "-z")
    names = run_here("diff", *options, "--ignore-submodules=dirty")
    return [root / name for name in names.split("\0") if name]


def settings_in(listing: str) -> list[tuple[str, str, str]]:
    """The (scope or origin, key, value) rows of `git config -z`, with one `--show-*` option."""
    fields = listing.split("\0")[:-1]
    pairs = (entry.partition("\n") for entry in fields[1::2])
    return [
        (source, key, value) for source, (key, _, value) in zip(fields[::2], pairs, strict=True)
    ]


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}


def _without_own_programs(where: Sequence[str]) -> dict[str, str]:
    """Variables that turn off configured hooks, and all filters but the user's, such as LFS."""
    command = [*where, "config", "-z", "--show-scope", "--get-regexp", r"^(filter|hook)\..+\."]
    found = settings_in(os.fsdecode(_run(command, _environment(), QUESTION_TIMEOUT_S, (0, 1))))
    users = {key: value for scope, key, value in found if scope not in ("local", "worktree")}
    overrides = {}
    for scope, key, _ in found:
        if key.startswith("hook."):
            overrides[f"{key.rpartition('.')[0]}.enabled"] = "false"
        elif scope in ("local", "worktree"):
            overrides[key] = users.get(key, "")
    first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    variables = {"GIT_CONFIG_COUNT": str(first + len(overrides))}
    for number, (key, value) in enumerate(overrides.items(), first):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def _run(
    arguments: Sequence[str], env: Mapping[str, str], timeout_s: int, ok: Sequence[int] = (0,)
) -> bytes:
    if not (git := program("git")):
        raise GitFailed("git isn't installed, or isn't on the PATH. Install it.")
    try:
        done = subprocess.run(
            [git, *_RUN_NOTHING, *arguments],
            input=b"",
            capture_output=True,
            timeout=timeout_s,
            env={**env, **_FETCH_NOTHING},
        )
    except subprocess.TimeoutExpired:
        raise GitFailed(f"git gave no answer in {timeout_s} s.") from None
    except (OSError, ValueError) as error:
        raise GitFailed(f"git can't be run: {error}.") from None
    if done.returncode not in ok:
        raise GitFailed(f"git says: {done.stderr.decode(errors='replace').strip().rstrip('.')}.")
    return done.stdout
