"""Finds the subjects that overlap a given one without looking at most of the others.

Two globs can overlap only if one's literal start is a prefix of the other's, and one's literal
end is a suffix of the other's. So globs are filed by their start, and under that by their end.
"""

import bisect
from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from swb.features.claims.patterns import Glob, globs_overlap, parse_pattern, plain_path
from swb.features.claims.subjects import Subject, same_repo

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
    repo: str
    glob: Glob
    middle: str  # Its longest literal between start and end, which a matching path must hold.


_Starts = _Prefixes[_Prefixes[list[_Entry]]]


class SubjectIndex:
    """Subjects, each under a key of the caller's choice."""

    def __init__(self) -> None:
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
        for glob in _globs(subject):
            start, end = _index_keys(glob)
            starts = self._by_name.setdefault(subject.name, _Prefixes())
            entry = _Entry(key, subject.repo, glob, max(glob.literals[1:-1], key=len, default=""))
            starts.setdefault(start, _Prefixes()).setdefault(end, []).append(entry)

    def discard(self, key: str) -> None:
        if (subject := self._subjects.pop(key, None)) is None:
            return
        if subject.token:
            self._by_token[subject.token].remove(key)
            if not self._by_token[subject.token]:
                del self._by_token[subject.token]
        for start, end in {_index_keys(glob) for glob in _globs(subject)}:
            starts = self._by_name[subject.name]
            ends = starts.values[start]
            ends.values[end] = [entry for entry in ends.values[end] if entry.key != key]
            if not ends.values[end]:
                ends.remove(end)
            if not ends.values:
                starts.remove(start)
            if not starts.values:
                del self._by_name[subject.name]

    def overlapping(self, subject: Subject) -> set[str]:
        keys = {
            key
            for key in self._by_token.get(subject.token, ())
            if not (subject.pattern and self._subjects[key].pattern)
            and subject.shares_token(self._subjects[key])
        }
        for glob in _globs(subject):
            keys |= self._matching(subject, glob)
        return keys

    def covering(self, file: Subject) -> set[str]:
        """The keys whose patterns match a file, in whose name no character is a wildcard."""
        return self._matching(file, plain_path(file.pattern))

    def _matching(self, subject: Subject, glob: Glob) -> set[str]:
        if not (starts := self._by_name.get(subject.name)):
            return set()
        start, end = glob.literals[0], glob.literals[-1][::-1]
        if glob.is_plain:
            lists = (entries for ends in starts.before(start) for entries in ends.before(end))
            near = [entry for entries in lists for entry in entries if entry.middle in start]
            below = starts.after(start + "/")
            near += [entry for ends in below for each in ends.values.values() for entry in each]
        else:
            lists = (entries for ends in starts.around(start) for entries in ends.around(end))
            near = [entry for entries in lists for entry in entries]
        return {
            entry.key
            for entry in near
            if same_repo(subject.repo, entry.repo) and globs_overlap(glob, entry.glob)
        }


def _globs(subject: Subject) -> tuple[Glob, ...]:
    return parse_pattern(subject.pattern) if subject.pattern else ()


def _index_keys(glob: Glob) -> tuple[str, str]:
    """Its start, and its end backwards. A plain path may be a folder, so anything may follow."""
    return glob.literals[0], "" if glob.is_plain else glob.literals[-1][::-1]
