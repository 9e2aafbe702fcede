"""What a worker keeps on disk: the lock on its name, conversations, and unsent results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import msgspec

from swb.features.tasks import shapes
from swb.protocol.errors import Conflict
from swb.system import files

KEEP_CONVERSATIONS_S = 30 * 24 * 3600
KEYS_FILE = "keys.env"


class WorkerFolder:
    def __init__(self, state_dir: Path, name: str) -> None:
        self.name = name
        # The prefix keeps a worker named ".." inside `workers`.
        self.path = state_dir / "workers" / f"worker-{name.lower()}"
        self.profile = self.path / "profile.json"
        self.spent = self.path / "spent.json"
        self.keys = self.path / KEYS_FILE

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder and lock it: two workers of one name would share a mailbox and tasks."""
        for folder in (self.path.parent.parent, self.path.parent, self.path):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        refusal = Conflict(f"A worker named {self.name!r} is running already. Choose another name.")
        with files.locked(self.path / "lock", refusal):
            for old in self.path.glob("conversation-*"):
                if old.stat().st_mtime < time.time() - KEEP_CONVERSATIONS_S:
                    old.unlink()
            yield

    def conversation(self, key: str) -> str | None:
        with suppress(FileNotFoundError):
            return self._file("conversation", key).read_text("utf-8") or None
        return None

    def save_conversation(self, key: str, conversation: str | None) -> None:
        path = self._file("conversation", key)
        if conversation is None:
            path.unlink(missing_ok=True)
            return
        # No sync: every task would wait for it, and a power cut costs only a follow-up's context.
        draft = self.path / "draft"
        draft.write_text(conversation, "utf-8")
        draft.replace(path)

    def keep_result(self, change: shapes.Change) -> Path:
        path = self._file("unsent", f"{change.task_id} {change.attempt}")
        files.write_atomically(path, msgspec.json.encode(change))
        return path

    def unsent_results(self) -> list[tuple[Path, shapes.Change]]:
        # Not validated here: agentd refuses a bad one, and the worker then fails its task.
        unsent = self.path.glob("unsent-*")
        return [(path, shapes.Change(**msgspec.json.decode(path.read_bytes()))) for path in unsent]

    def _file(self, kind: str, key: str) -> Path:
        return self.path / f"{kind}-{sha256(key.encode()).hexdigest()[:24]}"
