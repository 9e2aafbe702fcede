"""Keeps what git said for as long as the files that it read are unchanged."""

# Paths are plain text here, because pathlib is too slow for what runs before every edit.
# ruff: noqa: PTH116

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from swb.protocol.errors import InvalidArgument

T = TypeVar("T")

MAX_ENTRIES = 4096
# A failure is kept too, for twice as long each time: a git that hangs takes a thread with it.
FIRST_RETRY_S, LAST_RETRY_S = 1, 60

# Names files that an answer depends on. Call it before reading them, so that no change is missed.
Watch = Callable[..., None]


def file_version(path: str) -> object:
    """Differs after any write to a file, and after it is made, moved or deleted."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


@dataclass
class _Entry(Generic[T]):
    lock: threading.Lock = field(default_factory=threading.Lock)
    versions: dict[str, object] = field(default_factory=dict)
    answer: T | InvalidArgument | OSError | None = None
    read_at_s: float = 0
    retry_s: float = 0  # Zero unless the answer is a failure.


class FileCache(Generic[T]):
    """Any thread may use it. Those that want the same key share one reading."""

    def __init__(self, read: Callable[[str, Watch], T]) -> None:
        self._read = read
        self._entries: dict[str, _Entry[T]] = {}

    def get(self, key: str, max_age_s: float | None = None) -> T:
        if (entry := self._entries.get(key)) is None:
            if len(self._entries) >= MAX_ENTRIES:
                self._entries.clear()
            entry = self._entries.setdefault(key, _Entry())
        with entry.lock:
            if entry.answer is None or self._is_stale(entry, entry.retry_s or max_age_s):
                self._renew(key, entry)
            answer = entry.answer
        if isinstance(answer, InvalidArgument | OSError):
            raise answer.with_traceback(None)
        assert answer is not None
        return answer

    def _is_stale(self, entry: _Entry[T], max_age_s: float | None) -> bool:
        if max_age_s is not None and time.monotonic() - entry.read_at_s > max_age_s:
            return True
        return any(file_version(path) != version for path, version in entry.versions.items())

    def _renew(self, key: str, entry: _Entry[T]) -> None:
        def watch(*paths: str) -> None:
            for path in paths:
                if path not in entry.versions:
                    entry.versions[path] = file_version(path)

        entry.answer, entry.versions = None, {}
        try:
            entry.answer, entry.retry_s = self._read(key, watch), 0
        except (InvalidArgument, OSError) as error:
            entry.answer = error
            entry.retry_s = min(max(2 * entry.retry_s, FIRST_RETRY_S), LAST_RETRY_S)
        entry.read_at_s = time.monotonic()
