"""What a snapshot leaves out, and the sentences that say so."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from swb.protocol import secrets
from swb.protocol.text import first_few, one_line
from swb.repos.folders import loggable
from swb.repos.status import Tracked

# How much of an untracked file is searched for keys.
SEARCHED_BYTES = 64 << 10

_CREDENTIALS = re.compile(
    rb"(?:^|/)(?:"
    rb"[^/]*\.env|\.env[._-][^/]*|\.envrc|\.dev\.vars|[._]netrc|\.npmrc|\.pypirc|\.pgpass"
    rb"|\.git-credentials|\.htpasswd|id_(?:rsa|dsa|ecdsa|ed25519)(?:_sk)?|kubeconfig"
    rb"|\.?credentials(?:\.json|\.toml|\.ya?ml)?|secrets?\.(?:json|toml|ya?ml)"
    rb"|[^/]*\.(?:key|p12|pfx|ppk|jks|keystore|kdbx|tfstate|tfstate\.backup)"
    rb"|\.(?:ssh|aws|gnupg|kube)/.*|\.docker/config\.json"
    rb")\Z",
    re.IGNORECASE | re.DOTALL,
)
_TEMPLATE = re.compile(rb"(?:^|[/._-])(?:example|sample|template|dist)(?:\.env)?\Z", re.IGNORECASE)
# What some file system takes for `.git`. HFS+ skips these invisible characters.
_INVISIBLE = re.compile(rb"\xe2\x80[\x8c-\x8f\xaa-\xae]|\xe2\x81[\xaa-\xaf]|\xef\xbb\xbf")
_DOT_GIT = re.compile(rb"(?:^|[/\\])(?:\.git|git~1)[. ]*(?:[/\\:]|\Z)", re.IGNORECASE)
# A filter may be what encrypts a file. These are known not to.
_OPEN_FILTER = re.compile(r"lfs|nbstripout|.*(?:jupyter|notebook|ipynb).*")
_IN_PROGRESS = {
    "rebase-merge": "rebase", "rebase-apply": "rebase or `git am`", "BISECT_LOG": "bisection",
    "CHERRY_PICK_HEAD": "cherry-pick", "REVERT_HEAD": "revert",
}  # fmt: skip


class Reason(Enum):
    CREDENTIALS = "they look like credentials. To send one, `git add` it"
    FILTERED = "a git filter, which swb doesn't run, may encrypt them. To send one, `git add` it"
    STATE = "it has this host's key and mail"
    REPOSITORY = "they are repositories of their own"
    UNREADABLE = "they can't be read"
    SPECIAL = "they are pipes, sockets or devices"
    NAME = "git refuses their names"
    HIDDEN = "they are marked assume-unchanged or skip-worktree, so they go as last committed"


class Omissions:
    def __init__(self) -> None:
        self._paths: defaultdict[Reason, list[bytes]] = defaultdict(list)

    def add(self, reason: Reason, *paths: bytes) -> None:
        self._paths[reason] += paths

    def __len__(self) -> int:
        return sum(map(len, self._paths.values()))

    def notes(self) -> list[str]:
        found = [(reason, paths) for reason, paths in self._paths.items() if paths]
        return [f"Left out {listed(paths)}: {reason.value}." for reason, paths in found]


def listed(paths: Iterable[bytes]) -> str:
    return first_few([one_line(loggable(os.fsdecode(path)), 100) for path in sorted(paths)], 5)


def has_credentials_name(path: bytes) -> bool:
    return bool(_CREDENTIALS.search(path)) and not _TEMPLATE.search(path)


def holds_credentials(start: bytes) -> bool:
    """The password in a URL doesn't count: new tests and compose files are full of them."""
    return any(found.kind != "URL password" for found in secrets.find(start.decode("latin-1")))


def is_refused_name(path: bytes) -> bool:
    return bool(_DOT_GIT.search(_INVISIBLE.sub(b"", path)))


def may_encrypt(filter_name: str) -> bool:
    return not _OPEN_FILTER.fullmatch(filter_name)


def differences(root: Path, git_folder: Path, tracked: Tracked) -> list[str]:
    """How the receiver's tree will differ, whatever has changed."""
    notes = [
        f"A {name} is in progress. The files go as they stand, but it can't be continued there."
        for mark, name in _IN_PROGRESS.items()
        if (git_folder / mark).exists()
    ]
    if tracked.submodules:
        notes.append(
            f"Left out the files in submodules ({listed(tracked.submodules)}), changed or not. "
            "`git submodule update --init` fetches what was pushed of them."
        )
    filters = {name for path in tracked.attributes for name in _filters_in(root, path)}
    if b"lfs" in filters:
        notes.append("Unchanged Git LFS files go as pointers. `git lfs pull` fetches them.")
    if others := filters - {b"lfs"}:
        notes.append(f"Filters aren't run ({listed(others)}): their files go as git stores them.")
    return notes


def _filters_in(root: Path, attributes: bytes) -> list[bytes]:
    path = root / os.fsdecode(attributes)
    if path.is_symlink() or not (path.is_file() and os.access(path, os.R_OK)):
        return []
    with path.open("rb") as file:
        return re.findall(rb"(?m)^[^#\n]*\sfilter=(\S+)", file.read(1 << 20))
