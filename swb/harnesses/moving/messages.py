"""What two hosts say in the stream that opens a session, in this order.

    source                           target
    OpenSession  ------------------>
                 <------------------ Able       it has the power, git, tmux and the harness
    Tree         ------------------>
                 <------------------ Held
    File...      ------------------>            the pack, then the conversation
                 <------------------ Ready      the worktree is there, and nothing runs yet
    Go           ------------------>            for a move, after the offer is logged
                 <------------------ Started, or Stuck

A conversation travels only here. As a blob, any member could fetch it.
"""

import os
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, BinaryIO

from msgspec import Meta, Struct

from swb.features.sessions import Pause
from swb.harnesses.moving.shapes import Opened, Prompt
from swb.log.records import HostId
from swb.node import Node, Stream, StreamRequest
from swb.protocol.errors import Conflict, InvalidArgument, TooLarge, Unreachable
from swb.protocol.ids import AgentId, Count, HarnessName, PathText, Ulid, Word
from swb.protocol.limits import MIB
from swb.protocol.text import byte_size, one_line
from swb.repos.snapshots import MAX_CANDIDATES, Commit, Snapshot

MAX_FILES = 10_000
MAX_BYTES = 4096 * MIB
PACK, CONVERSATION = "pack", "conversation"


class OpenSession(StreamRequest, tag="session.open"):
    id: Ulid
    by: AgentId
    harness: HarnessName
    repo: Annotated[str, Meta(min_length=1, max_length=4096)]
    inside: PathText  # The folder to start in, from the top of the tree.
    prompt: Prompt
    mailbox: Word | None = None  # The one that moves.


class AskToMove(StreamRequest, tag="session.move"):
    """To a session's host, from a host that isn't its own. `Started` or `Stuck` answers."""

    id: Ulid
    by: AgentId
    mailbox: Word
    target: HostId
    prompt: Prompt


class Able(Struct, tag=True):
    pass


class Tree(Struct, tag=True):
    snapshot: Snapshot
    candidates: Annotated[list[Commit], Meta(max_length=MAX_CANDIDATES)]


class File(Struct, tag=True):
    """Its bytes follow."""

    name: PathText
    size: Count


class Sent(Struct, tag=True):
    """There are no more files."""

    session_id: Word | None
    pause: Pause | None
    is_unfinished: bool  # The move cut its turn short.


class Ready(Struct, tag=True):
    pass


class Go(Struct, tag=True):
    pass


class Started(Struct, tag=True):
    opened: Opened


class Stuck(Struct, tag=True):
    reason: Annotated[str, Meta(max_length=2000)]
    screen: Annotated[str, Meta(max_length=4000)]


class NotStarted(Conflict):
    """`screen` may show the conversation, so it is for the caller and never for the log."""

    def __init__(self, reason: str, screen: str = "") -> None:
        super().__init__(reason)
        self.screen = screen


async def expect(stream: Stream, kind: Any) -> Any:
    if (message := await stream.receive_message(kind)) is None:
        raise Unreachable("The other host ended the stream early.")
    if isinstance(message, Stuck):
        raise NotStarted(message.reason, message.screen)
    return message


async def send_files(node: Node, stream: Stream, files: dict[str, Path]) -> None:
    """A file that grows meanwhile goes as long as it was when its turn came."""
    for name, path in files.items():
        with await node.world.in_thread(partial(_to_read, path)) as file:
            left = os.fstat(file.fileno()).st_size
            await stream.send_message(File(name, left))
            while left:
                if not (data := await node.world.in_thread(partial(file.read, min(left, MIB)))):
                    raise Conflict(f"{path} was rewritten while it was being sent. Try again.")
                await stream.send(data)
                left -= len(data)


async def receive_files(node: Node, stream: Stream, folder: Path) -> Sent:
    count = total = 0
    while isinstance(message := await expect(stream, File | Sent), File):
        count, total, left = count + 1, total + message.size, message.size
        if count > MAX_FILES or total > MAX_BYTES:
            raise TooLarge(
                f"A tree and a conversation may be {MAX_FILES:,} files and {byte_size(MAX_BYTES)}."
            )
        path = inside(folder, message.name)
        with await node.world.in_thread(partial(_to_write, path)) as file:
            while left:
                if not (data := await stream.receive(min(left, MIB))):
                    raise Unreachable("The other host ended the stream in the middle of a file.")
                await node.world.in_thread(partial(file.write, data))
                left -= len(data)
    assert isinstance(message, Sent)
    return message


def _to_read(path: Path) -> BinaryIO:
    return path.open("rb")


def _to_write(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("xb")


def inside(folder: Path, name: str) -> Path:
    parts = PurePosixPath(name).parts
    if name.startswith("/") or "\0" in name or {"..", ".git"} & set(map(str.lower, parts)):
        raise InvalidArgument(f"{one_line(name)!r} points outside its folder, or into .git.")
    return folder.joinpath(*parts)
