"""What linked hosts say to each other. docs/protocol.md is the specification."""

from typing import Annotated, Any

from msgspec import DecodeError, Meta, Struct, msgpack

from swb.log.pruning import Floor
from swb.log.records import Heads, HostId, Record, WallMs
from swb.protocol.errors import PeerFault
from swb.protocol.ids import Count
from swb.protocol.limits import MIB

MAX_FRAME_BYTES = 64 * MIB


class Message(Struct, tag=str.lower, tag_field="t"):
    """Encoded as a map, so that a later version can add fields."""


class Have(Message):
    """The sender's heads: all of them at first, and then those that moved."""

    heads: Heads


class Route(Struct, array_like=True, frozen=True):
    via: HostId
    hops: Count


class Routes(Message):
    """Every host that the sender can reach now."""

    routes: dict[HostId, Route]


class Follow(Message):
    """Send me this host's records after these heads, and its presence, until I unfollow."""

    host: HostId
    heads: Heads


class Unfollow(Message):
    host: HostId


class Records(Message):
    records: list[Record]


class Floors(Message):
    """Comes before any record that the sender has pruned."""

    floors: list[Floor]


class Presence(Message):
    """A host's short-lived state, such as which sessions are busy. It is never logged."""

    host: HostId
    state: bytes


class Signal(Message):
    """From one host to another, relayed if need be. It is never logged, and may be lost."""

    source: HostId
    target: HostId
    hops: Count
    body: bytes


class Ping(Message):
    sent_ms: float


class Pong(Message):
    sent_ms: float
    wall_ms: WallMs


class Open(Message):
    """A new pipe on this link. A receiver that isn't `target` joins it to one on the next link."""

    pipe: Count
    target: HostId
    hops: Count  # The relays that it has passed.


class Data(Message):
    pipe: Count
    data: memoryview


class Got(Message):
    """This many more `Data` frames have arrived, of any pipe."""

    count: Count


class Credit(Message):
    """This many more of a pipe's bytes were consumed, so as many more may be sent."""

    pipe: Count
    size: Count


class Close(Message):
    pipe: Count
    reason: Annotated[str, Meta(max_length=1000)]


SyncFrame = Have | Routes | Follow | Unfollow | Records | Floors | Presence | Signal | Ping | Pong
PipeFrame = Open | Data | Got | Credit | Close
Frame = SyncFrame | PipeFrame

encode = msgpack.Encoder().encode
FRAMES: "msgpack.Decoder[Frame]" = msgpack.Decoder(Frame)


def decode(data: bytes, decoder: "msgpack.Decoder[Any]" = FRAMES) -> Any:
    try:
        return decoder.decode(data)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerFault(f"it sent a malformed frame: {error}") from None
