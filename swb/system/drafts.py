"""A private folder for a large file that is being written, which outlasts no failure for long."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Not hidden, so that whoever finds one after a power cut sees what it is.
PREFIX = "swb-unfinished-"
_EARLIER_PREFIX = ".swb-draft-"
# A draft has no lock for its first and last moments, when another thread may be clearing away.
_OWN_PREFIX = f"{PREFIX}{os.urandom(3).hex()}-"


@contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    remove_abandoned(parent)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=_OWN_PREFIX) as folder,
        Path(folder, "lock").open("a") as lock,
    ):
        with suppress(OSError):  # Some network disks have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(folder)


def remove_abandoned(parent: Path) -> None:
    """Delete the drafts whose writers were killed."""
    for folder in [*parent.glob(f"{PREFIX}*"), *parent.glob(f"{_EARLIER_PREFIX}*")]:
        if folder.name.startswith(_OWN_PREFIX) or folder.is_symlink():
            continue
        # In a checkout, a link or a pipe may have been given that name.
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), os.fdopen(os.open(folder / "lock", flags, 0o600), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
