"""A record is one group commit by one host: a signed header, and the events that it names.

The signature covers the events' hashes and not their bytes, so events can be pruned singly.
An event that was redacted is replaced by a blank: the same event without its text, and with a
checksum that ties it to the signed hash. adr/redaction.md says what that does and doesn't prove.
"""

from hashlib import sha256
from typing import Annotated

from msgspec import DecodeError, Meta, Struct, msgpack

from swb.log.keys import HostKey, Purpose, is_signed
from swb.protocol.errors import PeerFault
from swb.protocol.ids import Count, whole

WallMs = Annotated[int, Meta(ge=0, lt=2**47)]
PublicKey = Annotated[bytes, Meta(min_length=32, max_length=32)]
HostId = Annotated[str, Meta(pattern=whole("[a-z2-7]{16}"))]
StreamId = Annotated[str, Meta(pattern=whole("[a-z2-7]{16}-[a-z2-7]{8}"))]
# The highest sequence number held, by stream.
Heads = dict[StreamId, Count]

HASH_BYTES = 32
# The last field of a blank's JSON object.
_CHECKSUM = b',"blank":"%s"}'
_CHECKSUM_BYTES = len(_CHECKSUM % bytes(64))


class Header(Struct, array_like=True, gc=False):
    stream: StreamId
    seq: Count
    clock: Count  # The Lamport time of the first event. Each later event is one more.
    wall_ms: WallMs
    follows: Heads  # In a stream's first record: the heads of its host's earlier streams.
    hashes: bytes

    @property
    def size(self) -> int:
        return len(self.hashes) // HASH_BYTES

    def signs(self, position: int, event: bytes) -> bool:
        return self.hashes.startswith(sha256(event).digest(), position * HASH_BYTES)

    def names(self, position: int, event: bytes) -> bool:
        """Whether this is the event at that position, or an undamaged blank of it."""
        return self.signs(position, event) or event == self.blank(
            position, event[:-_CHECKSUM_BYTES] + b"}"
        )

    def blank(self, position: int, textless: bytes) -> bytes:
        signed = self.hashes[position * HASH_BYTES : (position + 1) * HASH_BYTES]
        return textless[:-1] + _CHECKSUM % sha256(signed + textless).hexdigest().encode()


class Record(Struct, array_like=True, gc=False):
    header: bytes
    signature: bytes
    events: list[bytes | None]  # None stands for a pruned event.
    # How long ago it was written. Each host that passes it on adds the time that it held it.
    age_ms: WallMs = 0


_decode_header = msgpack.Decoder(Header).decode


def read_header(header: bytes) -> Header:
    try:
        return _decode_header(header)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PeerFault(f"a record's header is malformed: {error}") from None


def sign(header: Header, events: list[bytes], key: HostKey) -> Record:
    header.hashes = b"".join([sha256(event).digest() for event in events])
    encoded = msgpack.encode(header)
    return Record(encoded, key.sign(Purpose.RECORD, encoded), list(events))


def verify(record: Record, header: Header, key: bytes) -> list[bytes]:
    """Gives the record's blanks, which its signature does not cover."""
    where = f"record {header.seq} of {header.stream}"
    if not is_signed(key, Purpose.RECORD, record.header, record.signature):
        raise PeerFault(f"{where} is badly signed")
    if not record.events or len(header.hashes) != len(record.events) * HASH_BYTES:
        raise PeerFault(f"{where} has the wrong number of events")
    blanks = []
    for position, event in enumerate(record.events):
        if event is not None and not header.signs(position, event):
            if not header.names(position, event):
                raise PeerFault(f"{where} holds an event that its host did not sign")
            blanks.append(event)
    return blanks
