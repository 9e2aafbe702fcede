"""Which addresses mean one repository, going by every clone that the mesh has seen."""

from collections import defaultdict
from collections.abc import Iterable

from swb.repos.addresses import repo_name
from swb.repos.clones import Clone

_Links = defaultdict[str, set[str]]


class Relatives:
    """Two addresses are related if a chain of clones leads back from one to the other.

    That is symmetric and not transitive: two projects made from one template are each related to
    the template, and not to each other.
    """

    def __init__(self) -> None:
        self.clones: dict[tuple[str, str], Clone] = {}  # By host and folder.
        self._reset()

    def _reset(self) -> None:
        self._links: tuple[_Links, _Links] | None = None
        self._found: dict[str, frozenset[str]] = {}
        self._names: dict[str, frozenset[str]] | None = None

    def load(self, clones: Iterable[tuple[str, Clone]]) -> None:
        self.clones = {(host, clone.folder): clone for host, clone in clones}
        self._reset()

    def note(self, host: str, clone: Clone) -> bool:
        """Gives whether any addresses have been linked or parted."""
        before, self.clones[host, clone.folder] = self.clones.get((host, clone.folder)), clone
        if has_changed := _steps_back(clone) != (_steps_back(before) if before else set()):
            self._reset()
        return has_changed

    def of(self, repo: str) -> frozenset[str]:
        """With `repo` itself."""
        back, forward = self._linked()
        if repo not in back and repo not in forward:
            return frozenset((repo,))
        if repo not in self._found:
            self._found[repo] = frozenset(_reach(back, repo) | _reach(forward, repo))
        return self._found[repo]

    def are_one(self, a: str | None, b: str | None) -> bool:
        return bool(a and b and (a == b or b in self.of(a)))

    def is_called(self, repo: str | None, typed: str) -> bool:
        """Whether `typed`, in lower case, is one of a repository's addresses or short names."""
        return any(
            typed in (each.lower(), each.rpartition("/")[2].lower(), repo_name(each))
            for each in (self.of(repo) if repo else ())
        )

    def names(self, repo: str) -> set[str]:
        return set(map(repo_name, self.of(repo)))

    def other_names(self, name: str) -> frozenset[str]:
        """All the short names of the repositories that have this one."""
        if self._names is None:
            self._names = {}
            for repo in {address for links in self._linked() for address in links}:
                known = self._names.get(repo_name(repo), frozenset())
                self._names[repo_name(repo)] = known | self.names(repo)
        return self._names.get(name, frozenset())

    def _linked(self) -> tuple[_Links, _Links]:
        if self._links is None:
            back, forward = self._links = defaultdict(set), defaultdict(set)
            for clone in self.clones.values():
                for later, earlier in _steps_back(clone):
                    back[later].add(earlier)
                    forward[earlier].add(later)
        return self._links


def _steps_back(clone: Clone) -> set[tuple[str, str]]:
    steps = {(clone.repo, other) for other in (*clone.same, *clone.upstream, *clone.former)}
    return steps | {(other, clone.repo) for other in clone.same}


def _reach(links: _Links, start: str) -> set[str]:
    found, waiting = {start}, [start]
    while waiting:
        new = links.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found
