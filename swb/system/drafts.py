"""A private folder for a large file that is being written, which outlasts no failure for long."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Not hidden, so that whoever finds one after a power cut sees what it is.
PREFIX = "swb-unfinished-"
_EARLIER_PREFIX = ".swb-draft-"


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    remove_abandoned(parent)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=PREFIX) as folder,
        Path(folder, "lock").open("a") as lock,
    ):
        with suppress(OSError):  # Some network disks have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(folder)


def remove_abandoned(parent: Path) -> None:
    """Delete the drafts whose writers were killed."""
    for folder in [*parent.glob(f"{PREFIX}*"), *parent.glob(f"{_EARLIER_PREFIX}*")]:
        with suppress(OSError), (folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
