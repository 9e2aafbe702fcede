"""How deeply JSON may nest. Parsers recurse, and each gives up at a depth of its own."""

import re
from itertools import accumulate

from msgspec import json

from swb.protocol.errors import TooLarge

FIELD_DEPTH = 64  # Of a free-form field, such as a task's options.
EVENT_DEPTH = 100  # Of an event or a request from another host, with such a field in it.

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]|\\.)*+"?|[][{}]')
_ESCAPE = re.compile(rb"\\.")


def is_deeper(encoded: bytes, most: int) -> bool:
    if encoded.count(b"[") + encoded.count(b"{") <= most:
        return False
    outside_strings = b"".join(_ESCAPE.sub(b"", encoded).split(b'"')[::2])
    steps = (1 if each in b"[{" else -1 for each in outside_strings.translate(None, _NOT_BRACKETS))
    return any(depth > most for depth in accumulate(steps))


def flattened(encoded: bytes) -> bytes:
    """An event with each part below `EVENT_DEPTH` as a string of JSON. 0.1.0 had no limit."""
    if not is_deeper(encoded, EVENT_DEPTH):
        return encoded
    parts, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(encoded):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == EVENT_DEPTH + 1:
                parts.append(encoded[start : token.start()])
                start = token.start()
        elif token[0] in (b"]", b"}"):
            if depth == EVENT_DEPTH + 1:
                parts.append(json.encode(encoded[start : token.end()].decode()))
                start = token.end()
            depth -= 1
    return b"".join([*parts, encoded[start:]])


def check_depth(name: str, value: object) -> None:
    try:
        if not is_deeper(json.encode(value), FIELD_DEPTH):
            return
    except RecursionError:
        pass
    raise TooLarge(
        f"`{name}` nests more than {FIELD_DEPTH} levels deep. Nothing was stored. "
        "Flatten it, or pass the deep part as a string."
    )
