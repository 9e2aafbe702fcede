"""A repository that snapshots are received into: a person's clone, or one of swb's own."""

import os
import re
import shutil
import threading
from contextlib import closing
from pathlib import Path
from typing import IO

from swb.protocol.errors import InvalidArgument, StorageFull, TooLarge
from swb.repos import history, packs
from swb.repos.contents import quoted
from swb.repos.git import DiskFull, Git, GitFailed
from swb.repos.layout import Layouts
from swb.repos.snapshots import MAX_CANDIDATES, Held, Incomplete, Snapshot
from swb.system.drafts import draft_folder
from swb.system.files import write_atomically

# A few small trees that name each other can stand for billions of files.
MAX_TREE_FILES = 2_000_000
MAX_PACKS = 50

# Real histories have these flaws, and they put no file in the wrong place.
_HARMLESS = (
    "badDate", "badDateOverflow", "badEmail", "badName", "badTimezone", "missingEmail",
    "missingNameBeforeEmail", "missingSpaceBeforeDate", "missingSpaceBeforeEmail", "nulInCommit",
    "zeroPaddedDate", "zeroPaddedFilemode", "badFilemode",
)  # fmt: skip
_STRICT = "--strict=" + ",".join(f"{flaw}=ignore" for flaw in _HARMLESS)
_MISSING = re.compile("unresolved delta|did not receive expected object|gitmodulesMissing")


class Repository:
    def __init__(self, folder: Path, layouts: Layouts, *, is_clone: bool) -> None:
        self.folder, self.is_clone = folder, is_clone
        self._layouts = layouts
        self.lock = threading.Lock()

    @property
    def git(self) -> Git:
        return self._layouts.of_git_folder(self.folder).git

    def holds(self, candidates: list[str]) -> Held:
        ids = [each for each in candidates[:MAX_CANDIDATES] if re.fullmatch("[0-9a-f]+", each)]
        return self._held(history.present(self.git, ids))

    def receive(self, snapshot: Snapshot, path: Path) -> Held:
        """Check a pack and keep it. If it is refused, or agentd dies, the repository is as it was.

        git's check refuses a tree with `..` or `.git` in it, and a pack that has a gap.
        """
        objects = self.folder / "objects"
        with self.lock, path.open("rb", buffering=0) as pack, draft_folder(objects) as draft:
            cut = packs.read_header(pack).cut
            git = self.git.with_env(
                GIT_OBJECT_DIRECTORY=draft,
                GIT_ALTERNATE_OBJECT_DIRECTORIES=quoted(bytes(objects)).decode(
                    errors="surrogateescape"
                ),
            )
            # A person's clone is never made shallow.
            new = [] if self.is_clone else sorted({*cut} - {*history.present(self.git, cut)})
            shallow = "".join(f"{commit}\n" for commit in (*self._shallow(), *new)).encode()
            if new:
                (draft / "shallow").write_bytes(shallow)
                git = git.with_env(GIT_SHALLOW_FILE=draft / "shallow")
            if not self.is_clone:  # This affects only the bases that complete a thin pack.
                git = git.with_config({"core.compression": "0"})
            if not _index(git, pack, draft, snapshot):
                raise Incomplete(
                    "The snapshot builds on commits that this host lacks. Fetch them into its "
                    "clone, or have the work sent again."
                )
            if new:
                write_atomically(self.folder / "shallow", shallow)
            (objects / "pack").mkdir(exist_ok=True)
            # git takes a pack to exist once its .idx does.
            for file in sorted((draft / "pack").iterdir(), key=lambda each: each.suffix == ".idx"):
                file.replace(objects / "pack" / file.name)
        return self._held([snapshot.commit, *snapshot.tips])

    def check_room(self, snapshot: Snapshot, folder: Path) -> None:
        """Before a snapshot's files are written in `folder`."""
        free = shutil.disk_usage(folder).free
        commits = (snapshot.commit, snapshot.staged, snapshot.conflicts, snapshot.head)
        for commit in filter(None, commits):
            size = 0
            with closing(self.git.lines("ls-tree", "-r", "-t", "-l", commit)) as lines:
                for count, line in enumerate(lines, 1):
                    if commit == snapshot.commit and (field := line.split(None, 4)[3]).isdigit():
                        size += int(field)
                    if count > MAX_TREE_FILES:
                        raise TooLarge(f"The snapshot has more than {MAX_TREE_FILES:,} files.")
                    if size > free:
                        raise StorageFull(
                            f"The snapshot's files need more than the {free >> 20:,} MiB that are "
                            f"free in {folder}. Free some space, and try again."
                        )

    def tidy(self) -> None:
        """Each snapshot adds a pack. In a clone, the person's own git gathers them up."""
        if not self.is_clone and len(list(self.folder.glob("objects/pack/*.idx"))) > MAX_PACKS:
            settings = {"gc.autoDetach": "false", "gc.cruftPacks": "true"}
            settings |= {"gc.autoPackLimit": str(MAX_PACKS), "repack.writeBitmaps": "false"}
            self.git.with_config(settings)("gc", "--auto", "--quiet")

    def _held(self, commits: list[str]) -> Held:
        return Held(tuple(commits), tuple(self._shallow()), self.is_clone)

    def _shallow(self) -> list[str]:
        return packs.shallow_commits(self.folder / "shallow")


def _index(git: Git, pack: IO[bytes], draft: Path, snapshot: Snapshot) -> bool:
    """Gives whether the snapshot is all there."""
    (draft / "pack").mkdir()
    try:
        # For a small pack, threads cost more than they save.
        threads = "--threads=" + ("1" if os.fstat(pack.fileno()).st_size < 1 << 20 else "0")
        git("index-pack", threads, "--stdin", "--fix-thin", _STRICT, stdin=pack)
    except DiskFull:
        raise
    except GitFailed as error:
        if _MISSING.search(str(error)):
            return False
        raise InvalidArgument(f"The snapshot is refused as unsafe or damaged. {error}") from None
    # The index of a pack lists its objects' ids, which saves asking git in the usual case.
    listed = b"".join(file.read_bytes() for file in draft.glob("pack/*.idx"))
    return bytes.fromhex(snapshot.commit) in listed or bool(history.present(git, [snapshot.commit]))
