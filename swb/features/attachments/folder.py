"""Gives attachments their own names, as `attachments/ID/HASH/NAME` in the state folder.

Each is a hard link to its blob. A symbolic one won't do: a harness asks before it follows a link
out of the folder that it may read.
"""

import asyncio
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from swb.features.blobs import Blob, Blobs
from swb.features.sessions import Viewer
from swb.node import Feature, Node
from swb.protocol import attachments
from swb.protocol.attachments import Attachment, File

_ID = re.compile(r"[0-9A-Z]{26}")


class Source(ABC):
    """A kind of thing that can have attachments. Its topics are `KIND:ID`, and perhaps more."""

    @abstractmethod
    def find(self, typed: str, viewer: Viewer) -> str | None:
        """The topic that an id stands for, if the viewer may see it."""

    @abstractmethod
    def topics(self, item_id: str) -> list[str]:
        """The same for a whole id, whoever may see it."""

    @abstractmethod
    def artifacts(self, topic: str) -> list[str]: ...


def id_of(topic: str) -> str:
    return topic.split(":")[1]


def blob_of(attachment: Attachment) -> Blob:
    return Blob(attachment.sha256, attachment.size)


class AttachmentFolder(Feature):
    def setup(self, node: Node) -> None:
        self.path = node.settings.state_dir / attachments.FOLDER
        self.sources: dict[str, Source] = {}  # By a topic's first word.
        self._blobs = node.feature(Blobs)
        self._blobs.on_changed.append(self._topic_changed)
        self._due: dict[str, None] = {}  # Ids.
        self._arranging = asyncio.Lock()

    async def start(self) -> None:
        found = await self.node.world.in_thread(lambda: sorted(self.path.glob("*")))
        self._due |= {each.name: None for each in found}
        for topic in self._blobs.names.topics():
            self._topic_changed(topic)
        self.node.spawn(self._arrange_forever())

    def is_erasing(self) -> bool:
        return bool(self._due) or self._arranging.locked()

    def attached(self, topic: str, *, erased: bool = False) -> list[Attachment]:
        """Those that remain, or else those that were redacted one by one."""
        if not _ID.fullmatch(id_of(topic)):  # It becomes a folder's name, and a peer chose it.
            return []
        found = attachments.among(self.sources[topic.partition(":")[0]].artifacts(topic))
        is_erased = partial(self._blobs.names.is_erased, topic)
        return [each for each in found if is_erased(blob_of(each)) == erased]

    def file(self, topic: str, attachment: Attachment) -> File:
        return File(attachment.name, attachment.size, str(self._place(topic, attachment)))

    def _place(self, topic: str, attachment: Attachment) -> Path:
        # The hash keeps a retried task's new result from being taken for its old one.
        return self.path / id_of(topic) / attachment.sha256[:8] / attachment.name

    def _topic_changed(self, topic: str) -> None:
        if topic.partition(":")[0] in self.sources and ":" in topic:
            self._due[id_of(topic)] = None
            self.node.wake("attachments")

    async def _arrange_forever(self) -> None:
        while True:
            await self.node.wait_for(["attachments"], lambda: self._due, None)
            item_id, _ = self._due.popitem()
            try:
                await self.arrange(item_id)
            except OSError as error:
                self._due[item_id] = None
                self.node.report_bug("Arranging attachments", error)
                await asyncio.sleep(1)

    async def arrange(self, item_id: str, asked_for: Iterable[str] = ()) -> None:
        """Make an id's folder agree with the log. A spare copy gets no link unless asked for."""
        try:
            async with self._arranging:
                if _ID.fullmatch(item_id):
                    links, needed = self._links(item_id)
                    needed.update(map(Path, asked_for))
                    await self.node.world.in_thread(
                        partial(_link, self.path / item_id, links, needed)
                    )
        finally:
            self.node.wake("erased")

    def _links(self, item_id: str) -> tuple[dict[Path, Path], set[Path]]:
        """Each link that may exist, with its target, and those that this host has a use for."""
        links, needed, me = dict[Path, Path](), set[Path](), self.node.host
        for topic in [each for source in self.sources.values() for each in source.topics(item_id)]:
            held = [each for each in self.attached(topic) if self._blobs.has(blob_of(each))]
            own = {self._place(topic, each): self._blobs.path(blob_of(each)) for each in held}
            links |= own
            if any(me in (b.author, *b.needed_by) for b in self._blobs.names.bundles(topic)):
                needed.update(own)
        return links, needed


def _link(folder: Path, blobs: dict[Path, Path], needed: set[Path]) -> None:
    """`blobs` has the target of each link that may stay. Those in `needed` are made."""
    kept_folders = {path.parent for path in blobs}
    for path in list(folder.glob("*/*")):
        if path.parent in kept_folders and path not in blobs:
            continue  # Its reader's, such as an archive's contents. It goes with the attachment.
        with suppress(FileNotFoundError):
            if path in blobs and path.samefile(blobs[path]):
                continue
        if path in blobs:
            needed.add(path)
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in sorted(needed & blobs.keys()):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError, FileNotFoundError):  # The blob may just have been erased.
            path.hardlink_to(blobs[path])
    for each in [*folder.glob("*"), folder]:
        with suppress(OSError):  # Only if it is empty.
            each.rmdir()
