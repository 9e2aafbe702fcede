"""Picks the line of a hit to show, and the places in it that match.

FTS5's `highlight` takes seconds on a long text with many matches. So it is given
only one passage of it, in a scratch table.
"""

import re
import sqlite3
from typing import NamedTuple

from swb.features.search import words
from swb.features.search.words import GAP

LENGTH = 160
PASSAGE = 2000
# About as much of a word as all its forms share.
STEM = 5

_START, _END = "\x02", "\x03"
_MATCH = re.compile(f"{_START}([^{_END}]*){_END}")

Span = tuple[int, int]


class Snippet(NamedTuple):
    text: str
    matches: list[Span]


class Snippets:
    """Serves one query."""

    @staticmethod
    def prepare(db: sqlite3.Connection) -> None:
        db.execute("ATTACH ':memory:' AS scratch")
        db.execute(
            "CREATE VIRTUAL TABLE scratch.passages USING fts5 "
            f'(text, columnsize = 0, tokenize = "{words.TOKENIZER}")'
        )

    def __init__(self, db: sqlite3.Connection, query: str) -> None:
        self._db = db
        self._any_term = words.expression(query, "OR")
        typed = re.findall(r"[^\W_]+", words.indexed(words.cleaned(query)).lower())
        self._stems = {word[:STEM] for word in typed}

    def of(self, indexed: str, original: str | None) -> Snippet:
        starts = range(0, len(indexed), PASSAGE)
        # The guess knows nothing of accents or of where words end, so FTS5 has the last word.
        matches = self._matches(indexed, [self._guess(indexed)])
        if not matches and len(starts) > 1:
            matches = self._matches(indexed, list(starts))
        return _around(matches, original or indexed)

    def _guess(self, text: str) -> int:
        """The start of the first passage that seems to have the most words of the query."""
        best, most = 0, 0
        for start in range(0, len(text), PASSAGE):
            passage = _passage(text, start).lower()
            if (count := sum(stem in passage for stem in self._stems)) > most:
                best, most = start, count
            if most == len(self._stems):
                break
        return best

    def _matches(self, text: str, starts: list[int]) -> list[Span]:
        """Where in the original text the first matching one of some passages matches."""
        db = self._db
        db.execute("BEGIN")
        try:
            rows = ((start, _passage(text, start)) for start in starts)
            db.executemany("INSERT INTO passages (rowid, text) VALUES (?, ?)", rows)
            select = "SELECT rowid, highlight(passages, 0, ?, ?) FROM passages (?) LIMIT 1"
            start, marked = db.execute(select, (_START, _END, self._any_term)).fetchone() or (0, "")
        finally:
            db.rollback()
        found, read, end = [], 0, start - text.count(GAP, 0, start)
        for match in _MATCH.finditer(marked):
            start = end + match.start() - read - marked.count(GAP, read, match.start())
            read, end = match.end(), start + len(match[1]) - match[1].count(GAP)
            found.append((start, end))
        return found


def _passage(text: str, start: int) -> str:
    # It overlaps the next one, so that a phrase across their border is whole in this one.
    return text[start : start + PASSAGE + LENGTH]


def _around(matches: list[Span], text: str) -> Snippet:
    """One line, from where most different words match."""

    def variety(first: int) -> int:
        near = (m for m in matches[first : first + 10] if m[0] < matches[first][0] + LENGTH // 2)
        return len({text[start:end].lower() for start, end in near})

    focus = matches[max(range(len(matches[:50])), key=variety)][0] if matches else 0
    start = max(0, min(focus - LENGTH // 4, len(text) - LENGTH))
    if start:
        start = text.find(" ", start, focus) + 1 or start
    end = start + LENGTH
    before, after = "…" * (start > 0), "…" * (end < len(text))
    shift = len(before) - start
    return Snippet(
        before + re.sub(r"\s", " ", text[start:end]) + after,
        [(a + shift, min(b, end) + shift) for a, b in matches if start <= a < end],
    )
