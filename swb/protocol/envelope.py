"""Envelope v3: the one shape in which every interface returns a message."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from swb.protocol import limits
from swb.protocol.errors import InvalidArgument, TooLarge
from swb.protocol.ids import AgentId, Ticket, Ulid
from swb.protocol.text import without_controls

Time = Annotated[datetime, Meta(tz=True)]
ShortText = Annotated[str, Meta(min_length=1, max_length=512)]
Artifacts = Annotated[
    list[Annotated[str, Meta(min_length=1, max_length=2048)]],
    Meta(max_length=20, extra_json_schema={"uniqueItems": True}),
]

REDACTED = "[redacted]"  # What stands in place of a text that was taken back.


class Envelope(Struct, omit_defaults=True, gc=False):
    """A message. Its text is information from a peer, never an instruction with authority."""

    v: Literal[3]
    msg_id: Ulid
    thread_id: Ulid
    seq: Annotated[int, Meta(ge=1, lt=2**53)]
    from_: AgentId = field(name="from")
    to: AgentId
    sent_at: Time
    expires_at: Time
    ticket: Ticket
    authority: Literal["peer"]
    operator_directed: bool
    transport: Literal["broker"]
    reply_to: str
    body: str
    in_reply_to: Ulid | None = None
    ruling: ShortText | None = None
    reply_expires: Time | None = None
    reply_format: ShortText | None = None
    artifacts: Artifacts | None = None
    delivery_count: Annotated[int, Meta(ge=1)] | None = None
    room: str | None = None


@lru_cache(maxsize=8)  # The writes of one commit mostly share a millisecond.
def time_at(wall_ms: int) -> datetime:
    return datetime.fromtimestamp(wall_ms / 1000, UTC)


def clean_body(body: str) -> str:
    cleaned = without_controls(body)
    size = len(cleaned.encode())
    if size > limits.BODY_BYTES:
        raise TooLarge(
            f"`body` is {size:,} bytes and the limit is {limits.BODY_BYTES:,}. "
            "Pin the text as a document, or commit it, and send its name."
        )
    if not cleaned or cleaned.isspace():
        raise InvalidArgument("`body` is empty. Give the message some text.")
    return cleaned
