"""Finds the subjects that overlap a given one without looking at most of the others."""

import bisect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from swb.features.claims.patterns import Glob, globs_overlap, parse_pattern, plain_path
from swb.features.claims.subjects import Subject, same_repo

# Once this many globs start alike, as all `**/NAME` do, more are filed by how they end.
_CROWDED = 8


class _Entry(NamedTuple):
    key: str
    repo: str
    glob: Glob
    longest_literal: str


class _Globs:
    """The globs of the repositories that share one short name."""

    def __init__(self) -> None:
        self._by_start: dict[str, dict[str, list[_Entry]]] = {}
        self._by_end: dict[str, dict[str, list[_Entry]]] = {}
        self._starts: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._by_start or self._by_end)

    def add(self, key: str, repo: str, glob: Glob) -> None:
        start, end = glob.literals[0], glob.literals[-1]
        if start not in self._by_start:
            bisect.insort(self._starts, start)
            self._by_start[start] = {}
        bucket = self._by_start[start]
        if len(bucket) >= _CROWDED and end and not glob.is_plain:
            bucket = self._by_end.setdefault(end, {})
        bucket.setdefault(key, []).append(_Entry(key, repo, glob, max(glob.literals, key=len)))

    def remove(self, key: str, glob: Glob) -> None:
        start, end = glob.literals[0], glob.literals[-1]
        if self._by_start.get(start, {}).pop(key, None) and not self._by_start[start]:
            del self._by_start[start]
            del self._starts[bisect.bisect_left(self._starts, start)]
        if self._by_end.get(end, {}).pop(key, None) and not self._by_end[end]:
            del self._by_end[end]

    def near_glob(self, glob: Glob) -> Iterator[_Entry]:
        start = glob.literals[0]
        buckets = self._starting(start)
        place = bisect.bisect_right(self._starts, start)
        while place < len(self._starts) and self._starts[place].startswith(start):
            buckets.append(self._by_start[self._starts[place]])
            place += 1
        for bucket in (*buckets, *self._by_end.values()):
            for entries in bucket.values():
                yield from entries

    def near_file(self, path: str) -> list[_Entry]:
        endings = filter(None, (self._by_end.get(path[cut:]) for cut in range(len(path))))
        return [
            entry
            for bucket in (*self._starting(path), *endings)
            for entries in bucket.values()
            for entry in entries
            if entry.longest_literal in path
        ]

    def _starting(self, text: str) -> list[dict[str, list[_Entry]]]:
        """The buckets of the globs whose literal start is a prefix of `text`."""
        return list(filter(None, (self._by_start.get(text[:cut]) for cut in range(len(text) + 1))))


class SubjectIndex:
    """Subjects, each under a key of the caller's choice."""

    def __init__(self) -> None:
        self._subjects: dict[str, Subject] = {}
        self._by_token: dict[str, set[str]] = {}
        self._by_name: dict[str, _Globs] = {}

    def add(self, key: str, subject: Subject) -> None:
        if self._subjects.get(key) == subject:
            return
        self.discard(key)
        if subject.pattern:
            for glob in parse_pattern(subject.pattern):
                self._by_name.setdefault(subject.name, _Globs()).add(key, subject.repo, glob)
        if subject.token:
            self._by_token.setdefault(subject.token, set()).add(key)
        self._subjects[key] = subject

    def discard(self, key: str) -> None:
        if (subject := self._subjects.pop(key, None)) is None:
            return
        if subject.token:
            self._by_token[subject.token].remove(key)
            if not self._by_token[subject.token]:
                del self._by_token[subject.token]
        if subject.pattern and (globs := self._by_name.get(subject.name)):
            for glob in parse_pattern(subject.pattern):
                globs.remove(key, glob)
            if not globs:
                del self._by_name[subject.name]

    def overlapping(self, subject: Subject) -> set[str]:
        keys = {
            key
            for key in self._by_token.get(subject.token, ())
            if not (subject.pattern and self._subjects[key].pattern)
        }
        if subject.pattern and (globs := self._by_name.get(subject.name)):
            for glob in parse_pattern(subject.pattern):
                keys |= _overlapping(subject.repo, glob, globs.near_glob(glob))
        return keys

    def covering(self, file: Subject) -> set[str]:
        """The keys whose patterns match a file, in whose name no character is a wildcard."""
        if not (globs := self._by_name.get(file.name)):
            return set()
        return _overlapping(file.repo, plain_path(file.pattern), globs.near_file(file.pattern))


def _overlapping(repo: str, glob: Glob, entries: Iterable[_Entry]) -> set[str]:
    return {
        entry.key
        for entry in entries
        if globs_overlap(glob, entry.glob) and same_repo(repo, entry.repo)
    }
