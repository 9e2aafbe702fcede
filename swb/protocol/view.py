"""How an answer looks on a terminal, described without a terminal library."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class Line:
    text: str
    style: str = ""  # A rich style, such as "bold" or "dim".


@dataclass
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    when_empty: str


Block = str | Line | Table
