"""What can be claimed: a ticket, any other token, or paths in a repository."""

from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from swb.features.claims.patterns import MAX_EXPANDED_CHARS, fold_case
from swb.repos.relatives import Relatives

MAX_SUBJECT_CHARS = 512
MAX_NESTING = 8

Pattern = Annotated[str, Meta(max_length=MAX_EXPANDED_CHARS)]


class Place(NamedTuple):
    """Paths in one repository, as in `Subject`."""

    name: str
    repo: str
    pattern: Pattern


class Subject(Struct, frozen=True, omit_defaults=True):
    token: str = ""
    """A ticket or token. A path keeps the bare word that it was typed as, since `deploy` is a
    folder to a session in one checkout and a token to a session elsewhere."""
    name: str = ""
    """The repository's short name."""
    repo: str = ""
    """One of the repository's addresses. Empty means any repository of that name."""
    pattern: Pattern = ""
    also: Annotated[tuple[Place, ...], Meta(max_length=MAX_NESTING)] = ()
    """Paths in a submodule are also paths in each superproject. These are their other names."""
    any_case: bool = False
    """It was named on a disk that ignores letter case."""

    def __str__(self) -> str:
        return f"{self.name}:{self.pattern}" if self.pattern else self.token

    @property
    def places(self) -> tuple[Place, ...]:
        return (Place(self.name, self.repo, self.pattern), *self.also) if self.pattern else ()

    def is_same(self, other: "Subject", relatives: Relatives) -> bool:
        if not (self.pattern and other.pattern):
            return str(self) == str(other) and self.shares_token(other, relatives)
        return any(
            self._spelled_alike(other, a.pattern, b.pattern) and same_repo(a, b, relatives)
            for a in self.places
            for b in other.places
        )

    def shares_token(self, other: "Subject", relatives: Relatives) -> bool:
        is_issue = self.token.startswith("#") and not (self.pattern or other.pattern)
        is_shared = not (is_issue and self.repo and other.repo)
        return self.token == other.token and (
            is_shared or _same_address(self.repo, other.repo, relatives)
        )

    def is_typed_alike(self, other: "Subject", relatives: Relatives) -> bool:
        """One text is read as a token, a file or a folder, by what is on disk at the time."""
        if not (self.pattern and other.pattern):
            return self.shares_token(other, relatives)
        return any(
            self._spelled_alike(other, a.pattern.removesuffix("/**"), b.pattern.removesuffix("/**"))
            for a in self.places
            for b in other.places
        )

    def _spelled_alike(self, other: "Subject", a: str, b: str) -> bool:
        return a == b or ((self.any_case or other.any_case) and fold_case(a) == fold_case(b))


def same_repo(a: Place, b: Place, relatives: Relatives) -> bool:
    if a.repo and b.repo:
        return _same_address(a.repo, b.repo, relatives)
    unknown, other = (b, a) if a.repo else (a, b)
    return a.name == b.name or (bool(other.repo) and unknown.name in relatives.names(other.repo))


def _same_address(a: str, b: str, relatives: Relatives) -> bool:
    if relatives.are_one(a, b):
        return True
    local, remote = (a, b) if a.startswith("/") else (b, a)
    # The machine that serves `box:git/api` knows it as /home/me/git/api.
    return (
        local.startswith("/")
        and not remote.startswith("/")
        and local.lower().endswith(remote[remote.find("/") :])
    )
