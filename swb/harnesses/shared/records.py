"""Reading the files that a running harness appends to."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

SEARCH_EVERY_S = 0.5


class GrowingFiles:
    def __init__(self) -> None:
        self.found: set[Path] = set()
        self._offsets: dict[Path, int] = {}
        self._searched_at = 0.0

    def read(self, search: Callable[[], Iterable[Path]]) -> bytes:
        """The new lines of the files that `search` has found. Searching is slow, so it is rarer."""
        if not self.found or time.monotonic() - self._searched_at >= SEARCH_EVERY_S:
            self._searched_at = time.monotonic()
            self.found.update(list(search()))
        return b"".join(map(self.added_to, sorted(self.found)))

    def search_again(self) -> None:
        self._searched_at = float("-inf")

    def added_to(self, path: Path, ending: bytes = b"\n") -> bytes:
        """The whole records that it has gained. One that is half written waits for next time."""
        try:
            with path.open("rb") as file:
                offset = self._offsets.get(path, 0)
                if file.seek(0, 2) < offset:  # It was written anew.
                    offset = 0
                file.seek(offset)
                before, found, _ = file.read().rpartition(ending)
        except OSError:
            return b""
        self._offsets[path] = offset + len(before + found)
        return before + found
