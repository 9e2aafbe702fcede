"""What Claude Code writes down about a session. No hook says that its user interrupted it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

TAIL_BYTES = 256 * 1024
_INTERRUPTED = "[Request interrupted by user"


class Status(msgspec.Struct, rename="camel"):
    """The file that each running Claude Code keeps up to date."""

    session_id: str = ""
    status: str = ""  # idle, shell (idle, with a job in the background), busy or waiting
    prompted_at: int = 0  # When its user last typed a prompt, in milliseconds.

    @property
    def is_idle(self) -> bool:
        return self.status in ("idle", "shell")


class Ending(NamedTuple):
    """How a transcript ends. The times are 0 for what didn't happen."""

    answered_ms: int = 0  # Its last message is the model's last of a turn.
    interrupted_ms: int = 0  # Its user interrupted a turn, and has typed nothing since.


def read_status(folder: Path, pid: int) -> Status:
    with suppress(OSError, ValueError):
        return msgspec.json.decode((folder / f"sessions/{pid}.json").read_bytes(), type=Status)
    return Status()


def find_transcript(folder: Path, session_id: str) -> Path | None:
    return next(folder.glob(f"projects/*/{session_id}.jsonl"), None)


def read_ending(transcript: Path) -> Ending:
    answered_ms = 0
    with suppress(OSError, LookupError, TypeError, ValueError, AttributeError):
        for number, row in enumerate(_messages_backwards(transcript)):
            at_ms = round(datetime.fromisoformat(row["timestamp"]).timestamp() * 1000)
            message = row["message"]
            if row["type"] == "assistant":
                if number == 0 and message.get("stop_reason") not in (None, "tool_use"):
                    answered_ms = at_ms
            elif row.get("origin", {}).get("kind") == "human":
                break
            elif _text(message["content"]).startswith(_INTERRUPTED):
                return Ending(answered_ms, at_ms)
    return Ending(answered_ms)


def _messages_backwards(transcript: Path) -> Iterator[dict[str, Any]]:
    with transcript.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - TAIL_BYTES))
        lines = file.read().splitlines()
    for line in reversed(lines):
        try:
            row = json.loads(line)
        except ValueError:  # The first line may be cut, and the last half written.
            continue
        if row.get("type") in ("user", "assistant") and not row.get("isSidechain"):
            yield row


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
