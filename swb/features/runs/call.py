"""The side of a run on the caller's host."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from swb.features.runs import messages, outputs
from swb.features.runs.conversation import Conversation, draft_file
from swb.features.runs.messages import RunCommand
from swb.features.snapshots import Snapshots
from swb.node import Node
from swb.protocol.errors import Conflict, StorageFull, SwbError, TooLarge, Unreachable
from swb.protocol.limits import MIB, MINUTE_MS
from swb.protocol.text import one_line
from swb.repos.snapshots import Held, Snapshot
from swb.repos.source import Source
from swb.thin.run import FAILED

# Time asleep doesn't count, so a laptop can be closed in the middle of a run.
PATIENCE_MINUTES = 10
RETRY_S = 0.25
NOTABLE_BYTES = 5 * MIB


class Console(Protocol):
    """Where a run's input comes from, and where its output goes."""

    async def read(self) -> bytes:
        """b"" at the end."""

    async def write(self, data: bytes, *, is_error: bool) -> None: ...

    async def say(self, text: str, *, is_passing: bool = False) -> None:
        """One line from swb itself. A passing one is of use only to a person who is waiting."""


class Interrupted(SwbError):
    def __init__(self, number: int) -> None:
        super().__init__("It was interrupted.")
        self.exit_code = 128 + number


class Call:
    def __init__(self, node: Node, host: str, request: RunCommand, held: dict[Any, Held]) -> None:
        """`held` is what hosts last said that they hold of each checkout."""
        self._node = node
        self._host, self.host_name = host, node.members.name(host)
        self.request = request
        self._held = held
        self._globs = outputs.parse(request.get)
        self._conversation = Conversation(node, self.host_name, messages.FromRunner)
        self._has_started = False
        self.files: list[str] = []  # Those that were brought back.

    @property
    def is_wanted(self) -> bool:
        return not self._conversation.ended

    def interrupt(self, number: int) -> None:
        if self._has_started and self._conversation.stream:
            self._conversation.send_signal(number)
        else:
            self._conversation.end(Interrupted(number))

    async def run(self, console: Console) -> int:
        """Gives the command's exit code. Cancelling it ends the command."""
        node, self._console = self._node, console
        node.spawn(self._keep_connected())
        try:
            folder = Path(self.request.root, self.request.inside)
            prepare = partial(outputs.Destination, folder, self._globs, self.host_name)
            destination = await node.world.in_thread(prepare)
            await self._send_tree()
            self._has_started = True
            passing_input = node.spawn(self._pass_input())
            try:
                return await self._follow(destination)
            finally:
                passing_input.cancel()
        except Interrupted as interrupted:
            if self._has_started:
                await console.say(f"The command will be ended when {self.host_name} is in reach.")
            return interrupted.exit_code
        except OSError as error:
            raise StorageFull(f"{error}. Check the disk, and that file's permissions.") from None
        finally:
            self._conversation.end(Conflict("This run is over."))

    async def _keep_connected(self) -> None:
        node, conversation, name = self._node, self._conversation, self.host_name
        lost_ms: float | None = None
        while not conversation.ended:
            self.request.is_resuming = conversation.received > 0
            try:
                async with node.streams.open(self._host, self.request) as stream:
                    opened_ms = node.awake_ms()
                    try:
                        await conversation.carry_on(stream)
                    finally:
                        if node.awake_ms() - opened_ms > 1000:
                            lost_ms = None
                continue
            except Unreachable as error:
                cause = error
            except SwbError as error:
                return conversation.end(error)
            except Exception:
                conversation.end(SwbError("agentd failed. Its log has the details."))
                raise
            if lost_ms is None and not conversation.ended:
                lost_ms = node.awake_ms()
                await self._console.say(f"Lost {name}. Waiting for it to return.", is_passing=True)
            is_late = lost_ms and node.awake_ms() - lost_ms > PATIENCE_MINUTES * MINUTE_MS
            if is_late or node.members.is_out or not node.members.is_member(self._host):
                outcome = "The command may have run. If it still does, it is ended on contact."
                conversation.end(Unreachable(f"Gave up on {name}. {cause} {outcome}"))
            await asyncio.sleep(RETRY_S)
        return None

    async def _send_tree(self) -> None:
        node, conversation = self._node, self._conversation
        store, off_loop = node.feature(Snapshots).store, node.world.in_thread
        source = await off_loop(partial(store.source, self.request.root))
        snapshot = await off_loop(source.take)
        for note in snapshot.notes:
            await self._console.say(note)
        key = (self._host, self.request.repo, self.request.root)
        # What it held last time, then what it says that it holds now, then nothing.
        for attempt in ("remembered", "asked", "whole"):
            held = self._held.get(key) if attempt == "remembered" else Held()
            if held is None:
                continue
            if attempt == "asked":
                commits = await off_loop(partial(source.candidates, snapshot))
                await conversation.send(messages.Offer(snapshot, commits))
                held = (await self._conversation.receive(messages.Holding)).held
            await self._send_pack(source, snapshot, held)
            answer = await self._conversation.receive(messages.Started | messages.Lacking)
            if isinstance(answer, messages.Started):
                self._held[key] = answer.held
                return
        raise conversation.broken("can't use a whole copy of the tree")

    async def _send_pack(self, source: Source, snapshot: Snapshot, held: Held) -> None:
        with draft_file(self._node) as pack:
            notes = await self._node.world.in_thread(partial(source.pack, snapshot, held, pack))
            for note in notes:
                await self._console.say(note)
            if (size := pack.stat().st_size) > NOTABLE_BYTES:
                text = f"Sending {size // MIB:,} MiB to {self.host_name}."
                await self._console.say(text, is_passing=True)
            await self._conversation.send(messages.Tree(snapshot))
            with pack.open("rb") as file:
                await self._conversation.send_file(file)

    async def _pass_input(self) -> None:
        with suppress(SwbError):
            while data := await self._console.read():
                await self._conversation.send(messages.Input(data))
            await self._conversation.send(messages.Input(b""))

    async def _follow(self, destination: outputs.Destination) -> int:
        kinds = messages.Output | messages.Note | messages.File | messages.Exited
        bytes_left, files_left, is_whole = outputs.MAX_BYTES, outputs.MAX_FILES, True
        while True:
            match await self._conversation.receive(kinds):
                case messages.Output(is_error, data):
                    await self._console.write(data, is_error=is_error)
                case messages.Note(text):
                    await self._console.say(one_line(text, 1000))
                case messages.File() as file:
                    if (files_left := files_left - 1) < 0:
                        raise TooLarge(f"--get brings {outputs.MAX_FILES:,} files at most.")
                    with draft_file(self._node) as draft:
                        bytes_left -= await self._conversation.receive_file(draft, bytes_left)
                        is_whole &= await self._place(destination, file, draft)
                case messages.Exited(code):
                    return int(code or (0 if is_whole else FAILED))

    async def _place(self, to: outputs.Destination, file: messages.File, draft: Path) -> bool:
        path, shown = os.fsdecode(file.path), one_line(file.path.decode(errors="replace"), 4096)
        place = partial(to.place, draft, path, is_executable=file.is_executable, age_ms=file.age_ms)
        try:
            ending = await self._node.world.in_thread(place)
        except OSError as error:
            await self._console.say(f"Can't write {shown}: {error.strerror}.")
            return False
        if ending is None:
            await self._console.say(f"{shown} is newer here, and the command didn't write it.")
            return True
        self.files.append(shown + ending)
        if ending:
            await self._console.say(
                f"{shown} is newer here, or no plain file, so it was left as it is. "
                f"The one from {self.host_name} is {shown}{ending}."
            )
        return not ending
