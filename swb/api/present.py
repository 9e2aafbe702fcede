"""The last step before an answer reaches a model: by the channel, by `/mcp` or in its shell.

Peers write much of every answer, so whatever a harness could take for a tag of its own is broken.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import json

from swb.protocol import framing, limits
from swb.protocol.text import UNPRINTABLE


def within_call_timeout(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A tool call's fields, with any wait cut to what a harness allows a call."""
    if isinstance(wait := fields.get("wait_seconds"), int | float):
        return {**fields, "wait_seconds": min(wait, limits.WAIT_SECONDS)}
    return dict(fields)


def as_json(answer: object) -> str:
    """It parses to the exact answer, so it suits a program too."""
    text = framing.defuse_json(json.encode(answer).decode())
    # Even when piped, since `| head` and `| less` end at a terminal.
    return UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
