"""audit.jsonl: one line for each change in the mesh, without any of the text that was written.

Lines are written a moment after the commit. The next start writes those that a crash lost.
"""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from logging.handlers import RotatingFileHandler
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, json

from swb.api.server import Agentd
from swb.log.store import Changes
from swb.node import Event, Node, Origin
from swb.protocol.envelope import time_at
from swb.protocol.limits import MIB

GATHER_S = 0.05
# After a long catch-up or a restore, changes before the last so many get no line.
MAX_BACKFILL = 10_000


class AuditSettings(Struct):
    file_bytes: Annotated[int, Meta(ge=0)] = 10 * MIB  # 0 turns the audit log off.
    old_files: Annotated[int, Meta(ge=1)] = 4


def install(agentd: Agentd) -> None:
    chosen = agentd.settings.section("audit", AuditSettings)
    if chosen.file_bytes:
        audit = _Audit(agentd.node, agentd.settings.state_dir / "audit.jsonl", chosen)
        agentd.node.on_commit.append(audit.note)
        agentd.node.spawn(audit.write_forever())


class _Audit:
    def __init__(self, node: Node, path: Path, chosen: AuditSettings) -> None:
        self._node = node
        self._file = _File(path, "a", chosen.file_bytes, chosen.old_files, "utf-8", delay=True)
        after = max(_last_id(path), node.log.newest_id() - MAX_BACKFILL)
        self._unwritten = node.log.events_after(after, MAX_BACKFILL)
        self._due = asyncio.Event()

    def note(self, changes: Changes) -> None:
        if changes.events:
            self._unwritten += changes.events
            self._due.set()

    async def write_forever(self) -> None:
        with closing(self._file):
            try:
                while True:
                    self._write()
                    await self._due.wait()
                    await asyncio.sleep(GATHER_S)
            finally:
                self._write()

    def _write(self) -> None:
        self._due.clear()
        changes, self._unwritten = self._unwritten, []
        if changes:
            lines = b"\n".join([self._line(*change) for change in changes])
            self._file.emit(logging.makeLogRecord({"msg": lines.decode()}))

    def _line(self, event: Event, origin: Origin) -> bytes:
        line = {
            "id": origin.local_id,
            "at": time_at(origin.wall_ms),
            "host": self._node.members.name(origin.host),
            "kind": event.kind(),
            "topic": event.topic,
            "details": {
                name: value
                for name, read in _readers(type(event))
                if (value := read(event)) is not None
            },
        }
        return json.encode(line)


class _File(RotatingFileHandler):
    _warned = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._warned:
            self._warned = True
            logging.getLogger("swb").warning("audit lines are being lost: %s", sys.exception())

    def close(self) -> None:
        with suppress(OSError):  # On a full disk, flushing fails once more.
            super().close()


@cache
def _readers(kind: type[Event]) -> list[tuple[str, Callable[[Event], Any]]]:
    return [(path.rpartition(".")[2].rstrip("_"), attrgetter(path)) for path in kind.audited]


def _last_id(path: Path) -> int:
    with suppress(OSError), path.open("rb+") as file:
        file.seek(max(0, path.stat().st_size - MIB))
        *lines, torn = file.read().split(b"\n")
        file.truncate(file.tell() - len(torn))
        with suppress(ValueError, LookupError):
            return int(json.decode(lines[-1])["id"])
    return 0
