"""Keeps each session's folder, repository, branch and model current, writing only on a change."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import PurePath

from msgspec.structs import replace

from swb.features.sessions.checkouts import Checkouts
from swb.features.sessions.directory import Directory, Mailbox, MailboxUpdated
from swb.node import Feature, Node
from swb.protocol import secrets
from swb.protocol.text import one_line
from swb.repos.checkouts import Files, Location, Unreadable

# A person may switch branch in another terminal, which no hook tells of. A look is a few `stat`
# calls, and the pause between two keeps a host with hundreds of folders as idle as any other.
LOOK_EVERY_TICKS = 2
BETWEEN_LOOKS_S = 0.1
MAX_PATH_CHARS = 4096


class Tracker(Feature):
    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._checkouts = node.feature(Checkouts)
        self._directory.on_change.append(self._mailbox_changed)
        self._reported: dict[str, str] = {}  # By mailbox: the folder that its harness last gave.
        self._round: asyncio.Task[None] | None = None
        self._ticks = 0

    def follow(self, mailbox: Mailbox, folder: str | None, model: str | None) -> None:
        folder, model = folder and secrets.mask(folder), model and secrets.mask(model)
        if model and (model := one_line(model)) and model != mailbox.model:
            self.node.write_soon(partial(self._set_model, mailbox.id, model))
        is_new = folder and folder != self._folder_of(mailbox)
        if folder and is_new and folder.startswith("/") and len(folder) <= MAX_PATH_CHARS:
            self._reported[mailbox.id] = folder
            self.node.spawn(self._look(folder, [mailbox.id]))

    def _mailbox_changed(self, before: Mailbox | None, mailbox: Mailbox) -> None:
        if mailbox.ended or (before and before.cwd != mailbox.cwd):
            self._reported.pop(mailbox.id, None)

    def _folder_of(self, mailbox: Mailbox) -> str | None:
        return self._reported.get(mailbox.id, mailbox.cwd)

    async def tick(self) -> None:
        self._ticks += 1
        if self._ticks % LOOK_EVERY_TICKS or (self._round and not self._round.done()):
            return
        folders: dict[str, list[str]] = {}
        for mailbox in self._directory.local():
            if not mailbox.ended and (folder := self._folder_of(mailbox)):
                folders.setdefault(folder, []).append(mailbox.id)
        if folders:
            self._round = self.node.spawn(self._look_at_all(folders))

    async def _look_at_all(self, folders: dict[str, list[str]]) -> None:
        for folder, mailbox_ids in folders.items():
            await self._look(folder, mailbox_ids)
            await asyncio.sleep(BETWEEN_LOOKS_S)

    async def _look(self, folder: str, mailbox_ids: list[str]) -> None:
        def locate(files: Files) -> tuple[bool, Location | None]:
            return (True, files.locate(folder)) if files.is_folder(folder) else (False, None)

        def moved() -> list[Mailbox]:
            current = filter(None, map(self._directory.mailboxes.get, mailbox_ids))
            there = (m for m in current if not m.ended and self._folder_of(m) == folder)
            return [new for old in there if (new := _placed(old, folder, location)) != old]

        with suppress(Unreadable):
            exists, location = await self._checkouts.probe(folder, locate)
            # A folder that is gone, or that only a container has, says nothing of the session.
            if exists and moved():
                await self.node.write(lambda: [self.node.emit(MailboxUpdated(m)) for m in moved()])

    def _set_model(self, mailbox_id: str, model: str) -> None:
        mailbox = self._directory.mailboxes.get(mailbox_id)
        if mailbox and not mailbox.ended and mailbox.model != model:
            self.node.emit(MailboxUpdated(replace(mailbox, model=model)))


def _placed(mailbox: Mailbox, folder: str, location: Location | None) -> Mailbox:
    """A `cd` within its checkout, or into a submodule of that, leaves a session where it is."""
    around = location
    while around and mailbox.checkout:
        if around.checkout.root == mailbox.checkout.root:
            return replace(mailbox, checkout=around.checkout)
        around = around.outer
    is_below = mailbox.cwd and PurePath(folder).is_relative_to(mailbox.cwd)
    if is_below and not (location or mailbox.checkout):
        return mailbox
    return replace(mailbox, cwd=folder, checkout=location.checkout if location else None)
