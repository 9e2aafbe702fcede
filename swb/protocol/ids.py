"""The shapes of ids and names, as types that msgspec checks and turns into JSON Schema."""

from typing import Annotated

from msgspec import Meta


def whole(pattern: str) -> str:
    # In Python, `$` alone also matches before a final newline.
    return rf"^(?:{pattern})$(?!\n)"


WORD = r"[A-Za-z0-9._-]+"

Ulid = Annotated[str, Meta(pattern=whole("[0-7][0-9A-HJKMNP-TV-Za-hjkmnp-tv-z]{25}"))]
Word = Annotated[str, Meta(pattern=whole(WORD), max_length=200)]
Name = Annotated[str, Meta(pattern=whole(WORD), max_length=64)]
HarnessName = Annotated[str, Meta(pattern=whole("[a-z]+"), max_length=32)]
AgentId = Annotated[str, Meta(pattern=whole(f"[a-z]+:{WORD}:[0-9]+:{WORD}"))]
Ticket = Annotated[
    str, Meta(pattern=whole("none|#[0-9]+|[A-Za-z][A-Za-z0-9_]*-[0-9]+"), max_length=64)
]
PathText = Annotated[str, Meta(max_length=4096)]
# An agent id, `name@host` or a bare name.
Who = Annotated[str, Meta(min_length=1, max_length=400)]
# Far enough below SQLite's 64 bits that no sum of them overflows.
Count = Annotated[int, Meta(ge=0, lt=2**53)]
Cursor = Count

HOST_ID_LENGTH = 16


def agent_id(harness: str, host: str, pid: int, session_id: str) -> str:
    return f"{harness}:{host}:{pid}:{session_id}"


def host_of(owned_id: str) -> str:
    """Streams and mailboxes start with their host's id, so ownership needs no lookup."""
    return owned_id[:HOST_ID_LENGTH]
