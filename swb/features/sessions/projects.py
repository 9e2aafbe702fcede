"""Names that belong to a project, as those of rooms and documents do.

`plan` is the caller's own project's, `api:plan` is project api's, and `:plan` is the shared one,
made outside any repository. A project is a repository. What is made in it is stored under the
maker's `Checkout.repo`, and found under any address that is related to that one.
"""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from swb.features.sessions.directory import Mailbox
from swb.features.sessions.feature import Sessions
from swb.node import Request, doc
from swb.protocol.errors import AmbiguousRecipient, InvalidArgument, NotFound
from swb.protocol.ids import PathText, Who
from swb.protocol.text import one_line
from swb.repos.addresses import repo_name
from swb.repos.checkouts import Unreadable
from swb.repos.relatives import Relatives

SHARED = ""
UNKNOWN = "?"  # Of a folder that can't be read. No session works in it.
Cwd = Annotated[PathText | None, doc("A folder that tells the project, for a caller in none.")]


class FromProject(Request, kw_only=True):
    """A request whose bare names are looked for in its caller's project."""

    cwd: Cwd = None


Reader = Annotated[Who | None, doc("You. A session sees its own; the operator, everything.")]


async def find_project(
    sessions: Sessions,
    mailbox: Mailbox | None,
    cwd: str | None,
    making: "ScopedName | None" = None,
    *,
    if_unreadable: str = SHARED,
) -> str:
    """`making` is the name of what may be about to be made in it."""
    if mailbox and mailbox.repo:
        return mailbox.repo
    try:
        checkout = await sessions.checkouts.find(cwd) if cwd else None
    except Unreadable as error:
        if making and making.project is None:  # It would be shared with every project.
            raise InvalidArgument(
                f"{error} Or name the project, as in api:{making.name}."
            ) from None
        return if_unreadable
    return checkout.repo if checkout else SHARED


def project_of(mailbox: Mailbox | None) -> str:
    return (mailbox and mailbox.repo) or SHARED


def short_name(project: str) -> str | None:
    return repo_name(project) if project else None


class ScopedName(NamedTuple):
    """A name as typed: `name` or `project:name`."""

    project: str | None  # None if it is bare.
    name: str

    @classmethod
    def parse(cls, text: str) -> "ScopedName":
        project, colon, name = text.rpartition(":")
        return cls(project.strip() if colon else None, name.strip())


class Scope(NamedTuple):
    """How names read to someone in project `here`. `owners` are the projects that have a name."""

    here: str
    relatives: Relatives

    def is_ours(self, project: str) -> bool:
        return project in self.relatives.of(self.here)

    def lists(self, project: str) -> bool:
        """Whether a listing without `all` shows what belongs to a project."""
        return SHARED in (self.here, project) or self.is_ours(project)

    def owner(
        self, scoped: ScopedName, owners: Collection[str], *, anywhere: bool = False
    ) -> str | None:
        """A bare name is looked for in other projects only with `anywhere`, or from SHARED."""
        if scoped.project is not None:
            found = self._called(scoped.project.lower(), owners)
        else:
            found = [each for each in owners if each == SHARED or self.is_ours(each)]
            found = found or (list(owners) if anywhere or self.here == SHARED else [])
        if ours := self._nearest(found):
            return ours[0]
        if len(found) > 1:
            options = " or ".join(sorted(qualified(each, scoped.name, owners) for each in found))
            raise AmbiguousRecipient(f"{scoped.name!r} could be {options}. Say which.")
        return found[0] if found else None

    def _called(self, typed: str, projects: Collection[str]) -> list[str]:
        exact = [each for each in projects if typed in (each.lower(), short_name(each))]
        return exact or [p for p in projects if self.relatives.is_called(p, typed)]

    def _nearest(self, projects: Collection[str]) -> list[str]:
        return sorted(filter(self.is_ours, projects), key=lambda each: (each != self.here, each))

    def distinct(self, projects: Collection[str]) -> set[str]:
        """With one address for each repository."""
        kept: set[str] = set()
        for each in (*self._nearest(projects), *sorted(projects)):
            if kept.isdisjoint(self.relatives.of(each)):
                kept.add(each)
        return kept

    def project_to_create_in(self, scoped: ScopedName, known: Collection[str]) -> str:
        if scoped.project is None:
            return self.here
        if (found := self.owner(scoped, self.distinct({self.here, SHARED, *known}))) is None:
            raise NotFound(
                f"No session works in a project called {one_line(scoped.project)!r}. "
                "A name can't have a ':' other than the one after its project."
            )
        return found

    def label(self, project: str, name: str, owners: Collection[str]) -> str:
        """The shortest form that someone in this project can pass back."""
        is_bare = project == next(iter(self._nearest({project, *owners})), SHARED)
        return name if is_bare else qualified(project, name, owners)


def qualified(project: str, name: str, owners: Collection[str]) -> str:
    """The shortest form that means the same in every project."""
    short = short_name(project) or SHARED
    clash = any(other != project and short_name(other) == short for other in owners)
    return f"{project if clash else short}:{name}"
