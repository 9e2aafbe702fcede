"""The file in which a snapshot travels: one line of JSON, and then a thin git pack."""

import hashlib
import os
import tempfile
import zlib
from pathlib import Path
from typing import IO

import msgspec

from swb.protocol.errors import InvalidArgument
from swb.repos import history
from swb.repos.git import Git
from swb.repos.snapshots import Commit, Held, Snapshot

MAX_HEADER_BYTES = 1 << 20
# The files of this many of the receiver's commits are compared with the snapshot's.
COMPARED = 3

_EMPTY_TREES = {
    "sha1": "4b825dc642cb6eb9a060e54bf8d69288fbee4904",
    "sha256": "6ef19b41225c5369f1c104d45d8d85efa9b057b53b14b4b9b939dd74decc5321",
}


class Header(msgspec.Struct, omit_defaults=True):
    cut: list[Commit] = []
    """Commits that come without their parents."""


def write(git: Git, snapshot: Snapshot, held: Held, known: set[str], path: Path) -> list[str]:
    """`known` are commits that the sender is sure to have. Gives notes on what is left out."""
    shared = list(held.commits)
    if not known.issuperset(shared):
        shared = history.present(git, shared)
    cut: list[str] = []
    notes = []
    if not ((held.is_clone and shared) or set(shared).issuperset(snapshot.tips)):
        commits, cut = history.unpushed(git, snapshot)
        shallow = git("rev-parse", "--path-format=absolute", "--git-path", "shallow")
        cut += shallow_commits(Path(os.fsdecode(shallow[:-1])))
        if len(commits) == history.MAX_UNPUSHED:
            notes.append(f"Only the last {len(commits):,} commits go: the receiver has no clone.")
    lines = [f"--shallow {commit}" for commit in (*cut, *held.shallow)]
    lines += [_child_of(git, snapshot, shared), *(f"^{commit}" for commit in shared)]
    options = ("--revs", "--thin", "--sparse", "--delta-base-offset", "--no-use-bitmap-index")
    with path.open("wb", buffering=0) as file:
        file.write(msgspec.json.encode(Header(cut)) + b"\n")
        git(
            "pack-objects", "-q", "--stdout", *options, stdin="\n".join(lines).encode(), stdout=file
        )
    return notes


def _child_of(git: Git, snapshot: Snapshot, shared: list[str]) -> str:
    """A commit to pack in the snapshot's place, whose other parents the receiver has.

    git leaves out only the files of parents, and the previous snapshot is no parent of this one.
    """
    others = [commit for commit in shared[:COMPARED] if commit != snapshot.head]
    if not others or snapshot.commit in shared:
        return snapshot.commit
    # git walks the newest commits first, so an early date would make it walk all the others.
    person = "swb <swb@localhost> 4000000000 +0000"
    empty_tree = _EMPTY_TREES[snapshot.object_format]
    parents = "".join(f"parent {commit}\n" for commit in (snapshot.commit, *others))
    text = f"tree {empty_tree}\n{parents}author {person}\ncommitter {person}\n\nswb pack\n"
    # Starting `git hash-object` for this would be a twentieth of a whole `swb run`.
    loose = f"commit {len(text)}\0{text}".encode()
    name = hashlib.new(snapshot.object_format, loose).hexdigest()
    (folder := Path(git.env["GIT_OBJECT_DIRECTORY"], name[:2])).mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
        draft.write(zlib.compress(loose))
    Path(draft.name).replace(folder / name[2:])
    return name


def read_header(file: IO[bytes]) -> Header:
    """Leaves `file`, which must have no buffer, at the start of the pack."""
    try:
        return msgspec.json.decode(file.readline(MAX_HEADER_BYTES), type=Header)
    except msgspec.DecodeError:
        raise InvalidArgument("What arrived is not a snapshot. Send it again.") from None


def shallow_commits(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
