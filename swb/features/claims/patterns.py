"""Path patterns, and whether some path could match two of them.

A pattern is a row of segments in which `**` stands for any run of them, and a segment is a row of
characters in which `*` does. So one function, `_rows_meet`, answers the question at both levels.
It never backtracks, and the limits below bound what is left of its cost.
"""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from swb.protocol.errors import InvalidArgument

MAX_ALTERNATIVES = 16
MAX_EXPANDED_CHARS = 512
MAX_WILD_PARTS = 16

_Item = TypeVar("_Item")
# The fixed runs of a row, with a star between each two: `a*bc*` is ("a", "bc", "").
_Row = Sequence[Sequence[_Item]]
_Ranges = tuple[tuple[int, int], ...]
_Character = str | _Ranges
_Segment = _Row[_Character]

_TOKEN = re.compile(r"\\.|\[[!^]?+\]?+[^\]]*\]|.")
_TOKEN_WITH_PLAIN_BRACKETS = re.compile(r"\\.|.")
_BRACES = re.compile(r"(?<!\\)\{([^{},]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[\\]")
# What has to be tried at every place: a set, or what follows a star.
_WILD_PART = re.compile(r"\[[^\]]*|\*+[^*\[]?")
_SLASH = (ord("/"), ord("/"))


class Glob(NamedTuple):
    """One reading of a pattern. The strings let an index rule it out without comparing rows."""

    row: _Row[_Segment]
    literals: tuple[str, ...]
    """Text that every match holds, in order. A match starts and ends with the first and last."""

    @property
    def is_plain(self) -> bool:
        return len(self.literals) == 1


def plain_path(path: str) -> Glob:
    """The glob that matches only `path`, whatever characters it holds."""
    return Glob(([(segment,) for segment in path.split("/")],), (path,))


def has_wildcards(text: str) -> bool:
    return bool(_WILDCARD.search(text) or _BRACES.search(text))


def escaped(path: str) -> str:
    """The pattern that matches only `path`."""
    return re.sub(r"[*?\[\\{]", r"\\\g<0>", path)


def fold_case(text: str) -> str:
    """One character for one, so that a `?` still stands for as much and no limit is passed."""
    if text.isascii():
        return text.lower()
    return "".join(
        next((each for each in (char.casefold(), char.lower()) if len(each) == 1), char)
        for char in text
    )


@functools.lru_cache(maxsize=1024)
def parse_pattern(pattern: str) -> tuple[Glob, ...]:
    """The readings of a relative path or glob. It matches what any of them matches."""
    texts = _expand_braces(pattern)
    if any(len({*_WILD_PART.findall(text)}) > MAX_WILD_PARTS for text in texts):
        raise InvalidArgument(
            f"subject: it has over {MAX_WILD_PARTS} different wildcards. Use a wider glob."
        )
    globs = []
    for text in texts:
        globs.append(_parse_glob(text, _TOKEN))
        if "[" in text:
            # Web frameworks name files `[id].tsx`, so brackets also stand for themselves.
            globs.append(_parse_glob(text, _TOKEN_WITH_PLAIN_BRACKETS))
    return tuple(glob for glob in globs if glob is not None)


def globs_overlap(a: Glob, b: Glob) -> bool:
    start_a, start_b = a.literals[0], b.literals[0]
    if not (start_a.startswith(start_b) or start_b.startswith(start_a)):
        return False
    # A plain path covers what is below it, once the other side shows that it is a folder.
    if a.is_plain and start_b.startswith(start_a + "/"):
        return True
    if b.is_plain and start_a.startswith(start_b + "/"):
        return True
    return _rows_meet(a.row, b.row, _segments_meet)


def _rows_meet(a: _Row[_Item], b: _Row[_Item], meet: Callable[[_Item, _Item], bool]) -> bool:
    if len(a) > 1 and len(b) > 1:
        # Each side's stars can swallow the other's middle, so only the ends can disagree.
        return all(map(meet, a[0], b[0])) and all(map(meet, reversed(a[-1]), reversed(b[-1])))
    runs, fixed = (a, b[0]) if len(a) > 1 else (b, a[0])
    if len(runs) == 1:
        return len(runs[0]) == len(fixed) and all(map(meet, runs[0], fixed))
    first, *middle, last = runs
    start, end = len(first), len(fixed) - len(last)
    if start > end or not (all(map(meet, first, fixed)) and all(map(meet, last, fixed[end:]))):
        return False
    return not middle or _runs_fit(middle, fixed[start:end], meet)


def _runs_fit(
    runs: _Row[_Item], fixed: Sequence[_Item], meet: Callable[[_Item, _Item], bool]
) -> bool:
    """Whether the runs can be laid on `fixed` in order. Bit n of a number stands for place n."""
    places: defaultdict[_Item, int] = defaultdict(int)
    for place, item in enumerate(fixed):
        places[item] |= 1 << place
    # Each distinct pair is compared once at most, however repetitive the two rows are.
    compared: defaultdict[_Item, int] = defaultdict(int)
    fits: defaultdict[_Item, int] = defaultdict(int)
    everywhere, possible = (1 << len(fixed)) - 1, -1
    for run in runs:
        for item in run:
            while unknown := possible & everywhere & ~compared[item]:
                other = fixed[unknown.bit_length() - 1]
                compared[item] |= places[other]
                fits[item] |= places[other] if meet(item, other) else 0
            possible = (possible & fits[item]) << 1
            if not possible:
                return False
        # The star after a run reaches every place from the run's earliest end onwards.
        possible |= -possible
    return True


def _segments_meet(a: _Segment, b: _Segment) -> bool:
    return a == b or _rows_meet(a, b, _characters_meet)


def _characters_meet(a: _Character, b: _Character) -> bool:
    if isinstance(a, str):
        return a == b if isinstance(b, str) else any(low <= ord(a) <= high for low, high in b)
    if isinstance(b, str):
        return _characters_meet(b, a)
    return any(low <= top and bottom <= high for low, high in a for bottom, top in b)


def _expand_braces(pattern: str) -> list[str]:
    done, waiting = [], [pattern]
    while waiting:
        text = waiting.pop()
        if braces := _BRACES.search(text):
            before, after = text[: braces.start()], text[braces.end() :]
            waiting += [before + choice + after for choice in braces[1].split(",")]
        else:
            done.append(text)
        if len(done) + len(waiting) > MAX_ALTERNATIVES or sum(map(len, done)) > MAX_EXPANDED_CHARS:
            raise InvalidArgument(
                f"subject: with any braces expanded, it is over {MAX_ALTERNATIVES} patterns or "
                f"{MAX_EXPANDED_CHARS} characters. Use a wider glob, or several claims."
            )
    return done


def _parse_glob(text: str, token: re.Pattern[str]) -> Glob | None:
    """None if nothing can match, as with the backward range in `[z-a]`."""
    if not _WILDCARD.search(text):
        return plain_path(text)
    names = [name for name in text.split("/") if name]
    if names[-1] == "**":
        # As in git, `src/**` is what is inside src, and not a file of that name.
        names.append("*")
    row: list[list[_Segment]] = [[]]
    literals = [""]
    for position, name in enumerate(names, start=1):
        if name == "**":
            row.append([])
            literals.append("")
            continue
        runs: list[list[_Character]] = [[]]
        for word in token.findall(name):
            if word == "*":
                runs.append([])
                literals.append("")
            elif word == "?" or (word[0] == "[" and len(word) > 1):
                if not (ranges := _character_set(word)):
                    return None
                runs[-1].append(ranges)
                literals.append("")
            else:
                runs[-1].append(word[-1])
                literals[-1] += word[-1]
        row[-1].append(tuple(map(tuple, runs)))
        if position < len(names):
            literals[-1] += "/"
    return Glob(row, tuple(literals))


def _character_set(word: str) -> _Ranges:
    """The characters that `?`, `[a-f]` or `[!a-f]` allows. A slash is never one of them."""
    if word == "?":
        return _all_but([_SLASH])
    negated = word[1] in "!^"
    members = re.findall(r"(.)(?:-(.))?", word[1 + negated : -1])
    listed = [(ord(low), ord(high or low)) for low, high in members if low <= (high or low)]
    return _all_but([*(listed if negated else _all_but(listed)), _SLASH])


def _all_but(ranges: Iterable[tuple[int, int]]) -> _Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        gaps.append((start, low - 1))
        start = max(start, high + 1)
    gaps.append((start, sys.maxunicode))
    return tuple((low, high) for low, high in gaps if low <= high)
