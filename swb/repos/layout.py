"""Where a repository's parts are, and a git for it that runs no filter or hook."""

import os
from pathlib import Path
from typing import NamedTuple

from swb.repos import git
from swb.repos.cache import FileCache, Watch

# Catches up with config files that didn't exist when they were looked for.
MAX_AGE_S = 60


class Layout(NamedTuple):
    git: git.Git
    own: Path  # Holds HEAD and the index.
    common: Path  # Holds objects, branches and the config.
    object_format: str
    config: dict[str, str]
    filters: set[str]  # The names of those that are configured, and turned off.

    def is_on(self, key: str, *, default: bool) -> bool:
        value = self.config.get(key)
        return default if value is None else value.lower() not in ("false", "no", "off", "0")


class Layouts:
    """Spares every snapshot the processes that read a repository's config."""

    def __init__(self) -> None:
        self._cache = FileCache(lambda key, watch: read(*key.split("\0"), watch=watch))

    def of_tree(self, root: Path, git_folder: Path | None = None) -> Layout:
        named = [f"--git-dir={git_folder}"] if git_folder else []
        return self._cache.get("\0".join([str(root), *named, "--work-tree=."]), MAX_AGE_S)

    def of_git_folder(self, folder: Path) -> Layout:
        return self._cache.get(f"{folder}\0--git-dir=.", MAX_AGE_S)


def read(folder: str, *options: str, watch: Watch = lambda *_paths: None) -> Layout:
    """Name the working tree in `options`: `core.worktree` could point anywhere."""
    if not Path(folder, ".git").is_dir():
        watch(f"{folder}/.git")
    plain = git.plumbing("-C", folder, *options)
    plain = plain.with_env(GIT_CEILING_DIRECTORIES=Path(folder).parent)
    where = ("--path-format=absolute", "--git-dir", "--git-common-dir", "--show-object-format")
    answer = os.fsdecode(plain("rev-parse", *where)).split("\n")
    if len(answer) != 4:
        raise git.GitFailed(f"The path {folder!r} has a line break. Rename that folder.")
    own, common = Path(answer[0]), Path(answer[1])
    # HEAD decides `includeIf.onbranch`.
    watch(f"{common}/config", f"{own}/config.worktree", f"{own}/HEAD", f"{Path.home()}/.gitconfig")
    settings = git.settings_in(os.fsdecode(plain("config", "--list", "--show-origin", "-z")))
    git.watch_sources(settings, folder, watch)
    config = {key: value for _, key, value in settings}
    filters = _subsections(config, "filter")
    off = {f"filter.{name}.{key}": "" for name in filters for key in ("clean", "smudge", "process")}
    off |= {f"filter.{name}.required": "false" for name in filters}
    off |= {f"hook.{name}.enabled": "false" for name in _subsections(config, "hook")}
    off |= {"core.safecrlf": "false", "submodule.recurse": "false"}
    return Layout(plain.with_config(off), own, common, answer[2], config, filters)


def _subsections(config: dict[str, str], section: str) -> set[str]:
    keys = (key.removeprefix(f"{section}.") for key in config if key.startswith(f"{section}."))
    return {key.rpartition(".")[0] for key in keys if "." in key}


def create_bare(folder: Path, object_format: str) -> git.Git:
    made = git.plumbing(f"--git-dir={folder}")
    made("init", "--quiet", "--bare", "--template=", f"--object-format={object_format}")
    return made
