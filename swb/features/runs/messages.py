"""What the two hosts of a run say to each other. docs/protocol.md has the order."""

from typing import Annotated

from msgspec import Meta, Struct

from swb.node import PeerReply, PeerRequest, StreamRequest
from swb.protocol.ids import AgentId, Count, PathText, Ulid
from swb.repos.snapshots import Held, Snapshot

CHUNK_BYTES = 256 * 1024


class RunCommand(StreamRequest, tag="run.command"):
    """Sent again after each cut. A host starts the command only for an id that is new to it."""

    id: Ulid
    by: AgentId
    command: Annotated[list[bytes], Meta(min_length=1)]
    repo: PathText
    root: PathText  # The checkout on the caller's host.
    inside: PathText  # The way from there to the caller's folder.
    get: list[PathText]
    merge_errors: bool  # Errors go into the output's pipe, which keeps the order of the two.
    is_resuming: bool = False  # The caller has heard from this run before.


class Wanted(PeerReply, tag="run.wanted"):
    is_wanted: bool


class AskWanted(PeerRequest[Wanted], tag="run.ask_wanted"):
    """Whether the caller is still there, for a run that has lost its stream."""

    run: Ulid


class Message(Struct, tag=True, array_like=True):
    pass


class Chunk(Message):
    """The next bytes of a file."""

    data: bytes
    is_last: bool


# From the caller


class Offer(Message):
    """Answered by `Holding`."""

    snapshot: Snapshot
    commits: list[str]


class Tree(Message):
    """Followed by the chunks of a pack. Answered by `Started`, or by `Lacking`."""

    snapshot: Snapshot


class Input(Message):
    data: bytes  # Empty at the end.


# From the host that runs it


class Holding(Message):
    held: Held


class Lacking(Message):
    """The pack left out objects that this host doesn't hold after all."""


class Started(Message):
    held: Held


class Output(Message):
    is_error: bool
    data: bytes


class File(Message):
    """One that `get` matches. Followed by its chunks."""

    path: Annotated[bytes, Meta(max_length=4096)]
    is_executable: bool
    age_ms: Count | None  # Since its last change, unless this command made that.


class Note(Message):
    text: str


class Exited(Message):
    code: Annotated[int, Meta(ge=0, le=255)]


class Failed(Message):
    code: str
    error: str


FromCaller = Offer | Tree | Chunk | Input
FromRunner = Holding | Lacking | Started | Output | File | Chunk | Note | Exited | Failed
