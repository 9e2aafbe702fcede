"""Finds the subjects that overlap a given one without looking at most of the others.

Two globs can overlap only if one's literal start is a prefix of the other's, and one's literal
end is a suffix of the other's. So globs are filed by their start, and under that by their end.
Both are in lower case, since a subject may come from a disk that ignores case.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from swb.features.claims.patterns import Glob, fold_case, globs_overlap, parse_pattern, plain_path
from swb.features.claims.subjects import Place, Subject, same_repo
from swb.repos.relatives import Relatives

T = TypeVar("T")


class _Prefixes(Generic[T]):
    """Values under text keys, kept in order so that keys can be found by how they start."""

    __slots__ = ("_keys", "values")

    def __init__(self) -> None:
        self._keys: list[str] = []
        self.values: dict[str, T] = {}

    def setdefault(self, key: str, value: T) -> T:
        if key not in self.values:
            bisect.insort(self._keys, key)
        return self.values.setdefault(key, value)

    def remove(self, key: str) -> None:
        del self.values[key]
        del self._keys[bisect.bisect_left(self._keys, key)]

    def before(self, text: str) -> list[T]:
        """Those whose key is a prefix of `text`, or all of it."""
        if len(self._keys) <= len(text):
            return [self.values[key] for key in self._keys if text.startswith(key)]
        prefixes = (text[:cut] for cut in range(len(text) + 1))
        return [self.values[key] for key in prefixes if key in self.values]

    def after(self, text: str) -> Iterator[T]:
        """Those whose key starts with `text`."""
        for place in range(bisect.bisect_left(self._keys, text), len(self._keys)):
            if not self._keys[place].startswith(text):
                return
            yield self.values[self._keys[place]]

    def around(self, text: str) -> list[T]:
        return [*(self.before(text[:-1]) if text else ()), *self.after(text)]


class _Entry(NamedTuple):
    key: str
    place: Place
    any_case: bool
    glob: Glob
    middle: str  # Its longest literal between start and end, which a matching path must hold.


_Starts = _Prefixes[_Prefixes[list[_Entry]]]


class SubjectIndex:
    """Subjects, each under a key of the caller's choice."""

    def __init__(self, relatives: Relatives) -> None:
        self._relatives = relatives
        self._subjects: dict[str, Subject] = {}
        self._by_token: dict[str, set[str]] = {}
        self._by_name: dict[str, _Starts] = {}

    def add(self, key: str, subject: Subject) -> None:
        if self._subjects.get(key) == subject:
            return
        self.discard(key)
        self._subjects[key] = subject
        if subject.token:
            self._by_token.setdefault(subject.token, set()).add(key)
        for place, glob in _globs(subject):
            start, end = _index_keys(glob)
            starts = self._by_name.setdefault(place.name, _Prefixes())
            middle = fold_case(max(glob.literals[1:-1], key=len, default=""))
            entry = _Entry(key, place, subject.any_case, glob, middle)
            starts.setdefault(start, _Prefixes()).setdefault(end, []).append(entry)

    def discard(self, key: str) -> None:
        if (subject := self._subjects.pop(key, None)) is None:
            return
        if subject.token:
            self._by_token[subject.token].remove(key)
            if not self._by_token[subject.token]:
                del self._by_token[subject.token]
        for name, start, end in {(p.name, *_index_keys(glob)) for p, glob in _globs(subject)}:
            starts = self._by_name[name]
            ends = starts.values[start]
            ends.values[end] = [entry for entry in ends.values[end] if entry.key != key]
            if not ends.values[end]:
                ends.remove(end)
            if not ends.values:
                starts.remove(start)
            if not starts.values:
                del self._by_name[name]

    def overlapping(self, subject: Subject) -> set[str]:
        keys = {
            key
            for key in self._by_token.get(subject.token, ())
            if not (subject.pattern and self._subjects[key].pattern)
            and subject.shares_token(self._subjects[key], self._relatives)
        }
        for place in subject.places:
            keys |= self._matching(place, parse_pattern, any_case=subject.any_case)
        return keys

    def covering(self, file: Subject) -> set[str]:
        """The keys whose patterns match a file, in whose name no character is a wildcard."""
        found = (
            self._matching(place, lambda path: (plain_path(path),), any_case=file.any_case)
            for place in file.places
        )
        return set().union(*found)

    def _matching(
        self, place: Place, parse: Callable[[str], tuple[Glob, ...]], *, any_case: bool
    ) -> set[str]:
        relatives, folded = self._relatives, fold_case(place.pattern)
        names = relatives.names(place.repo) if place.repo else relatives.other_names(place.name)

        def overlap_in_any_case(entry: _Entry) -> bool:
            theirs = fold_case(entry.place.pattern)
            if (folded, theirs) == (place.pattern, entry.place.pattern):
                return False  # That has been tried.
            return any(globs_overlap(a, b) for a in parse(folded) for b in parse_pattern(theirs))

        return {
            entry.key
            for name in {place.name, *names} & self._by_name.keys()
            for glob in parse(place.pattern)
            for entry in _near(self._by_name[name], glob)
            if entry.place.repo == place.repo != "" or same_repo(place, entry.place, relatives)
            if globs_overlap(glob, entry.glob)
            or ((any_case or entry.any_case) and overlap_in_any_case(entry))
        }


def _near(starts: _Starts, glob: Glob) -> list[_Entry]:
    start, end = fold_case(glob.literals[0]), fold_case(glob.literals[-1])[::-1]
    if not glob.is_plain:
        lists = (entries for ends in starts.around(start) for entries in ends.around(end))
        return [entry for entries in lists for entry in entries]
    lists = (entries for ends in starts.before(start) for entries in ends.before(end))
    near = [entry for entries in lists for entry in entries if entry.middle in start]
    below = starts.after(start + "/")
    return near + [entry for ends in below for each in ends.values.values() for entry in each]


def _globs(subject: Subject) -> list[tuple[Place, Glob]]:
    return [(place, glob) for place in subject.places for glob in parse_pattern(place.pattern)]


def _index_keys(glob: Glob) -> tuple[str, str]:
    """Its start, and its end backwards. A plain path may be a folder, so anything may follow."""
    return fold_case(glob.literals[0]), "" if glob.is_plain else fold_case(glob.literals[-1])[::-1]
