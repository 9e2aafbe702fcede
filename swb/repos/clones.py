"""What one clone says of the repository that it belongs to. adr/repository-identity.md has why."""

# Paths are plain text here, because pathlib is too slow for what runs before every edit.
# ruff: noqa: PTH110, PTH111, PTH118

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from swb.repos import git
from swb.repos.addresses import Url, repo_name, ssh_config
from swb.repos.cache import Watch
from swb.repos.folders import common_folder, git_folder_of, loggable, true_path, worktree_of

# A clone of a local clone takes that one's addresses. The bound ends a cycle of such remotes.
MAX_LOCAL_HOPS = 4
MAX_ADDRESSES = 32

Addresses = Annotated[tuple[str, ...], Meta(max_length=MAX_ADDRESSES)]


class Clone(Struct, frozen=True, omit_defaults=True):
    """A git folder, which any number of working trees may share. It is logged."""

    folder: str
    repo: str
    """The address under which its sessions, claims, rooms and documents are stored."""
    same: Addresses = ()
    """Other spellings of that, and its remotes of the same name: forks and mirrors."""
    upstream: Addresses = ()
    """Its `upstream`, if that has another name. It may be a template."""
    former: Addresses = ()
    """What it was known by before its remotes changed. That may be a template too."""
    commit: str = ""
    """One that it holds, which tells it from another repository that is put in its folder."""
    is_whole: bool = False
    """It is neither shallow nor partial, so it has all that lies behind `commit`."""


class _Remotes(NamedTuple):
    own: list[str]
    upstream: list[str]


def read_clone(folder: str, before: Clone | None, watch: Watch) -> Clone:
    """`before` is what was last known of the same folder."""
    watch(f"{folder}/shallow")
    own, upstream = _remotes(folder, watch, MAX_LOCAL_HOPS)
    own, upstream = list(map(loggable, own)), list(map(loggable, upstream))
    if before and before.commit and not _holds(folder, before.commit):
        # At the same address, it is only its history that was rewritten.
        before = replace(before, commit="") if before.repo in own else None
    commit = (before and before.commit) or _some_commit(folder, watch)
    repo = before.repo if before and before.repo in own else own[0]
    former = before.former if before else ()
    if before and before.repo != repo:
        former = (before.repo, *before.same, *former)
    return Clone(
        loggable(folder),
        repo,
        _distinct(own, without=[repo]),
        _distinct(upstream, without=own),
        _distinct(former, without=own),
        commit,
        is_whole=not (_is_partial(folder) or os.path.exists(f"{folder}/shallow")),
    )


def _distinct(addresses: Iterable[str], without: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(a for a in addresses if a not in without))[:MAX_ADDRESSES]


def _is_partial(folder: str) -> bool:
    return any(Path(folder).glob("objects/pack/*.promisor"))


def _holds(folder: str, commit: str) -> bool:
    return bool(git.ask(folder, "rev-parse", "--quiet", "--verify", f"{commit}^{{object}}"))


def _some_commit(folder: str, watch: Watch) -> str:
    command = ("for-each-ref", "--count=1", "--format=%(objectname)")
    if not (commit := git.ask(folder, *command).strip()):
        watch(f"{folder}/refs/heads", f"{folder}/reftable")
    return commit


def _remotes(folder: str, watch: Watch, hops_left: int) -> _Remotes:
    watch(f"{folder}/config", f"{Path.home()}/.gitconfig", str(ssh_config()))
    settings = git.settings_in(git.ask(folder, "config", "--list", "--show-origin", "-z"))
    git.watch_sources(settings, "/", watch)
    urls = [
        (key.removeprefix("remote.").rpartition(".")[0], value)
        for kind in (".url", ".pushurl")
        for _, key, value in settings
        if key.startswith("remote.") and key.endswith(kind) and value
    ]
    if not urls:
        return _Remotes([Url("", worktree_of(folder)).address], [])
    has_rewrites = any(key.endswith(".insteadof") for _, key, _ in settings)

    def resolve(url: str) -> _Remotes:
        spellings = [url]
        if has_rewrites:
            rewritten = git.ask(folder, "ls-remote", "--get-url", "--", url).removesuffix("\n")
            # A shorthand such as `gh:` is this host's own, and so is the mirror for a full URL.
            spellings = [url, rewritten] if "." in Url.parse(url).host else [rewritten, url]
        parsed = dict.fromkeys(map(Url.parse, spellings))
        return _joined([_behind(each, folder, watch, hops_left) for each in parsed])

    main = next((entry for entry in urls if entry[0] == "origin"), urls[0])
    found = [resolve(main[1])]
    name = repo_name(found[0].own[0])
    for remote, url in [entry for entry in urls if entry != main][:MAX_ADDRESSES]:
        if remote != "template" and repo_name(Url.parse(url).address) == name:
            found.append(resolve(url))
        elif remote == "upstream":
            found.append(_Remotes([], resolve(url).own))
    return _joined(found)


def _behind(url: Url, folder: str, watch: Watch, hops_left: int) -> _Remotes:
    if url.host:
        return _Remotes(url.addresses(), [])
    source = os.path.realpath(os.path.join(worktree_of(folder), os.path.expanduser(url.path)))
    try:
        source = true_path(source)
        bare = (each for each in (source, f"{source}.git") if os.path.exists(f"{each}/HEAD"))
        if hops_left and (found := git_folder_of(source) or next(bare, None)):
            return _remotes(common_folder(found), watch, hops_left - 1)
    except (OSError, git.GitFailed):
        pass  # A source that is gone or denied still has its path.
    return _Remotes([Url("", source).address], [])


def _joined(several: list[_Remotes]) -> _Remotes:
    own = [address for each in several for address in each.own]
    return _Remotes(own, [address for each in several for address in each.upstream])
