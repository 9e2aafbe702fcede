"""How an answer looks on a terminal, described without a terminal library."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Line:
    text: str
    style: str = ""  # A rich style, such as "bold" or "dim".
    marks: Sequence[tuple[int, int]] = ()  # Spans of the text to pick out.


@dataclass
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    when_empty: str


Block = str | Line | Table


def indented(text: str) -> str:
    """A peer's text, set in so that no line of it can pass for a heading."""
    return "\n".join(f"  {line}" for line in text.splitlines())
