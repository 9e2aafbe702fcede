"""Cleaning and shortening text that came from a user or a peer."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Overrides, embeddings and isolates, which can make a line read as something that it doesn't say.
# Right-to-left letters need none of them, and the marks U+200E, U+200F and U+061C are left alone.
_REORDERING = r"\u202a-\u202e\u2066-\u2069"
# What a terminal acts on, though JSON need not escape it and no colour code of ours holds it.
UNPRINTABLE = re.compile(rf"[\x7f-\x9f{_REORDERING}]")


def without_controls(text: str) -> str:
    """Drop control characters other than newline and tab."""
    return text if text.isprintable() else _CONTROLS.sub("", text)


def printable(text: str) -> str:
    """For showing, never for storing: without control characters or any that reorder a line."""
    return text if text.isprintable() else UNPRINTABLE.sub("", _CONTROLS.sub("", text))


def one_line(text: str, limit: int = 200) -> str:
    line = " ".join(without_controls(text).split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def as_name(text: str) -> str:
    """In the characters that the name of a session or host may have. It may come out empty."""
    if not text.isascii():
        from anyascii import anyascii

        text = anyascii(unicodedata.normalize("NFC", text))
    return re.sub(r"[^a-z0-9._-]+", "-", text.lower()).strip("-.")


def first_few(words: list[str], limit: int = 3) -> str:
    """As in "a, b, c and 2 more"."""
    more = f" and {len(words) - limit} more" if len(words) > limit else ""
    return ", ".join(words[:limit]) + more


def counted(number: int, noun: str, *, cap: int | None = None) -> str:
    """As in "1 task" and "2 tasks". A count that stopped at `cap` reads "100+ tasks"."""
    return f"{number:,}{'+' if number == cap else ''} {noun}{'' if number == 1 else 's'}"


def suggestion(typed: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, with a space in front, or nothing."""
    closest = get_close_matches(typed.lower(), list(known), n=1, cutoff=0.4)
    return f" Closest match: {closest[0]!r}." if closest else ""


def byte_size(size: int) -> str:
    """As in "12 bytes", "3.4 kB" and "1.2 GB"."""
    for unit, step in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= step:
            return f"{size / step:,.1f} {unit}"
    return counted(size, "byte")


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds / size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"
