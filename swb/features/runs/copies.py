"""The warm copies on this host: which run has which, and when one is deleted.

Each is `runs/copies/KEY-NUMBER/NAME` in the state folder. Its outer folder's time is its last use.
"""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, json

from swb.features.runs.messages import RunCommand
from swb.features.snapshots import Snapshots
from swb.node import Node
from swb.protocol.limits import DAY_MS
from swb.protocol.text import as_name


class RunSettings(Struct):
    copies: Annotated[int, Meta(ge=0)] = 8  # That are kept while no run has them.
    copy_days: Annotated[float, Meta(gt=0)] = 14


class Copies:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._chosen = node.settings.section("run", RunSettings)
        self._folder = node.settings.state_dir / "runs/copies"
        self._in_use: set[Path] = set()

    @contextmanager
    def borrowed(self, host: str, request: RunCommand) -> Iterator[Path]:
        """The folder for the first copy of the caller's checkout that no other run has."""
        key = sha256(json.encode([host, request.repo, request.root])).hexdigest()[:12]
        slots = (self._folder / f"{key}-{number}" for number in count(1))
        slot = next(slot for slot in slots if slot not in self._in_use)
        slot.mkdir(parents=True, exist_ok=True)
        self._in_use.add(slot)
        try:
            yield slot / (as_name(Path(request.root).name)[:64] or "checkout")
        finally:
            self._in_use.discard(slot)
            with suppress(OSError):
                os.utime(slot)

    async def trim(self) -> None:
        while slot := next(self._surplus(), None):
            self._in_use.add(slot)
            # If this fails it stays in use, so that nothing runs in what is left of it.
            await self._node.world.in_thread(partial(self._delete, slot))
            self._in_use.discard(slot)

    def _surplus(self) -> Iterator[Path]:
        idle = [(s.stat().st_mtime, s) for s in self._folder.glob("*-*") if s not in self._in_use]
        oldest_s = time.time() - self._chosen.copy_days * DAY_MS / 1000
        for place, (used_s, slot) in enumerate(sorted(idle, reverse=True)):
            if place >= self._chosen.copies or used_s < oldest_s:
                yield slot

    def _delete(self, slot: Path) -> None:
        store = self._node.feature(Snapshots).store
        for folder in slot.iterdir():  # A command may have put more beside its copy.
            if folder.is_dir() and not folder.is_symlink():
                store.copy(folder).delete()
        shutil.rmtree(slot)
