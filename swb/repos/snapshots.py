"""A snapshot is a working tree as it stands, as git commits. These are what hosts say about one.

    HEAD <- staged <- commit

The last two are made by swb, with a fixed author and HEAD's date, so the same work always has the
same name. docs/snapshots.md says what travels, and adr/snapshots.md why.
"""

from typing import Annotated

from msgspec import Meta, Struct

from swb.protocol.errors import Conflict
from swb.protocol.text import counted

MAX_CANDIDATES = 256
MAX_LISTED = 20

# Ids from another host become arguments of git, so nothing else may pass for one.
Commit = Annotated[str, Meta(pattern=r"\A[0-9a-f]{40}(?:[0-9a-f]{24})?\Z")]
Lines = Annotated[tuple[Annotated[str, Meta(max_length=1000)], ...], Meta(max_length=MAX_LISTED)]


class Snapshot(Struct, frozen=True, omit_defaults=True):
    commit: Commit
    """Its tree is the working tree."""
    head: Commit | None = None
    """None before the first commit."""
    staged: Commit | None = None
    """Its tree is the index, if that differs from HEAD's."""
    merging: Annotated[tuple[Commit, ...], Meta(max_length=32)] = ()
    """What a merge in progress brings in."""
    conflicts: Commit | None = None
    """Its folders 1, 2 and 3 hold the base, ours and theirs of each unresolved path."""
    branch: Annotated[str, Meta(max_length=300)] = ""
    left_out: int = 0
    """How many changed paths it lacks."""
    notes: Lines = ()
    """What was left out or will differ, for the sender and the receiver to read."""

    @property
    def object_format(self) -> str:
        return "sha1" if len(self.commit) == 40 else "sha256"

    @property
    def tips(self) -> list[str]:
        """The user's own commits that it stands on."""
        return [self.head, *self.merging] if self.head else []


class Held(Struct, frozen=True, omit_defaults=True):
    """What a receiver has, so that it needn't be sent."""

    commits: Annotated[tuple[Commit, ...], Meta(max_length=MAX_CANDIDATES)] = ()
    """Nearest to the snapshot first."""
    shallow: tuple[Commit, ...] = ()
    """Commits whose parents it lacks."""
    is_clone: bool = False
    """A person's clone must get every commit between what it has and the snapshot."""


class Changes(Struct, frozen=True, omit_defaults=True):
    """A summary of a snapshot. Its lists stop at `MAX_LISTED`."""

    commits: int = 0
    """How many are on no remote."""
    subjects: Lines = ()
    files: int = 0
    """How many differ from HEAD."""
    paths: Lines = ()
    """Each after its letter, as in `M src/api.py`."""
    insertions: int = 0
    deletions: int = 0

    def headline(self) -> str:
        files = f"{counted(self.files, 'uncommitted file')} (+{self.insertions} -{self.deletions})"
        parts = [counted(self.commits, "unpushed commit")] * bool(self.commits)
        return " and ".join(parts + [files] * bool(self.files)) or "no changes"

    def text(self) -> str:
        lines = [self.headline()]
        for listed, total in ((self.subjects, self.commits), (self.paths, self.files)):
            lines += listed
            if total > len(listed):
                lines.append(f"and {total - len(listed):,} more")
        return "\n  ".join(lines)


class Incomplete(Conflict):
    """A pack leaves out something that its receiver turns out to lack."""
