"""agentd's only way into people's folders: on a thread, and with a deadline.

A folder may block for ever (a dead network disk, macOS's privacy prompt) or be denied. The question
is then answered from the checkouts that were seen there before.
"""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from swb.features.sessions.directory import Directory
from swb.features.sessions.repositories import CloneSeen, Repositories
from swb.node import Feature, Node
from swb.protocol.errors import DaemonFailed, StorageFull
from swb.repos.checkouts import Checkout, Disk, Files, Location, Memory, OtherMesh, Unreadable
from swb.repos.clones import Clone
from swb.repos.mounted import Mount
from swb.system.environment import has_meshes

T = TypeVar("T")

# A hook gives up on agentd after 1.6 s.
HOOK_WAIT_S = 1
WAIT_S = 5
# A session that starts has its checkout read afresh, unless that was done this recently.
FRESH_S = 60
MAX_FOUND = 4096

_mount: ContextVar[Mount | None] = ContextVar("mount", default=None)


class Looked(NamedTuple, Generic[T]):
    found: T
    trouble: Unreadable | None  # If set, `found` is from memory.


class Checkouts(Feature):
    def setup(self, node: Node) -> None:
        self._repositories = node.feature(Repositories)
        self._directory = node.feature(Directory)
        self._disk = Disk(self._repositories.own_clone, str(node.settings.state_dir))
        # By folder: the looks that are under way, oldest first, each with when it began.
        self._pending: dict[str, dict[object, float]] = {}
        # By folder as it was given: what `find` last answered.
        self._found: dict[str, Checkout | None] = {}

    async def start(self) -> None:
        for mailbox in sorted(self._directory.local(), key=lambda m: self._directory.stamps[m.id]):
            if mailbox.checkout:
                self._disk.recall_checkout(mailbox.checkout, is_in_use=not mailbox.ended)

    @contextmanager
    def confined_to(self, mount: Mount) -> Iterator[None]:
        """For a call from a token's holder: within it, no look sees anything but its mount."""
        before = _mount.set(mount)
        try:
            yield
        finally:
            _mount.reset(before)

    async def look(
        self, folder: str, work: Callable[[Files], T], wait_s: float = WAIT_S
    ) -> Looked[T]:
        """Do `work`, which is about `folder`. It raises `Unreadable` if memory has no answer."""
        if mount := _mount.get():
            return Looked(await self._on_thread(mount.root, partial(work, mount), wait_s), None)
        try:
            return Looked(await self.on_disk(folder, partial(work, self._disk), wait_s), None)
        except OtherMesh:
            raise
        except Unreadable as trouble:
            return Looked(work(Memory(self._disk.roots.copy(), trouble)), trouble)

    async def on_disk(self, folder: str, work: Callable[[], T], wait_s: float) -> T:
        """Raises `Unreadable` once any look at the same folder has taken `wait_s`."""
        if _mount.get():
            raise Unreadable(folder, "an agent's token opens none of this host's files.")
        return await self._on_thread(folder, work, wait_s)

    async def _on_thread(self, folder: str, work: Callable[[], T], wait_s: float) -> T:
        now_s = self.node.world.steady_ms() / 1000
        pending = self._pending.setdefault(folder, {})
        left_s = wait_s - (now_s - next(iter(pending.values()), now_s))
        if left_s <= 0:
            raise Unreadable.blocked(folder)
        outcome = self.node.world.in_thread(work)
        pending[outcome] = now_s
        outcome.add_done_callback(partial(self._finished, folder))
        await asyncio.wait([outcome], timeout=left_s)
        if not outcome.done():
            raise Unreadable.blocked(folder)
        if self._disk.unlogged:
            await self._log_clones()
        return outcome.result()

    def _finished(self, folder: str, outcome: "asyncio.Future[T]") -> None:
        outcome.exception()  # Its caller may have stopped waiting.
        self._pending.get(folder, {}).pop(outcome, None)
        if not self._pending.get(folder):
            self._pending.pop(folder, None)

    async def probe(self, folder: str, work: Callable[[Files], T]) -> T:
        """A look that is tried even while others are stuck, and ends their hold if it gets through.

        What blocked them may have been something else, such as a mount that a link leads to.
        """
        found = await self.on_disk(f"{folder}/.", partial(work, self._disk), HOOK_WAIT_S)
        self._pending.pop(folder, None)
        return found

    async def _log_clones(self) -> None:
        """Before whatever names their addresses, so that no host holds that without these."""

        def is_news(clone: Clone) -> bool:
            return clone != self._repositories.own_clone(clone.folder)

        def log() -> list[Clone]:
            clones = list(self._disk.unlogged.copy().values())
            for clone in filter(is_news, clones):
                self.node.emit(CloneSeen(clone))
            return clones

        with suppress(StorageFull, DaemonFailed):  # Reading must work while writing doesn't.
            self._disk.mark_logged(await self.node.write(log))

    async def find(
        self, folder: str, wait_s: float = WAIT_S, *, afresh: bool = False
    ) -> Checkout | None:
        """A folder's checkout. Raises `Unreadable` if there is no telling."""

        def locate(files: Files) -> Location | None:
            if afresh and isinstance(files, Disk):
                return files.locate(folder, FRESH_S)
            return files.locate(folder)

        location, _ = await self.look(folder, locate, wait_s)
        self._found.pop(folder, None)
        self._found[folder] = location.checkout if location else None
        if len(self._found) > MAX_FOUND:
            del self._found[next(iter(self._found))]
        return self._found[folder]

    async def require_own(self, folder: str | None) -> None:
        """Raises `Unreadable` if a folder is another mesh's, or may be."""
        if folder and folder.startswith("/") and has_meshes(os.environ):
            await self.on_disk(folder, partial(self._disk.require_own, folder), HOOK_WAIT_S)

    async def if_own(self, folder: str | None) -> str | None:
        with suppress(Unreadable):
            await self.require_own(folder)
            return folder
        return None

    def last_found(self, folder: str) -> Checkout | None:
        """What `find` gave, for use inside a write."""
        return self._found.get(folder)
