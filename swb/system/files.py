"""Writing a file atomically, and holding a lock file."""

import fcntl
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    """A crash leaves the old file or the new one, never a part."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Make a file's content, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_open(descriptor)
    finally:
        os.close(descriptor)


def sync_open(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # Its fsync leaves the data in the drive's cache.
        with suppress(OSError):  # Some file systems can do no more.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextmanager
def locked(
    path: Path, refusal: Exception, lock: Callable[[TextIO, int], None] = fcntl.flock
) -> Iterator[TextIO]:
    """Hold a lock file, or raise `refusal`. The kernel releases it if the process dies.

    `flock` and `lockf` don't exclude each other, so a file's kind of lock must never change.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise refusal from None
        yield file
