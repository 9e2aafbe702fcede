"""Names that belong to a project, as those of rooms and documents do.

`plan` is the caller's own project's, `api:plan` is project api's, and `:plan` is the shared one,
made outside any repository. A project is a repository, known by its `Checkout.repo`.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, NamedTuple

from swb.features.sessions.directory import Mailbox
from swb.features.sessions.feature import Sessions
from swb.node import Request, doc
from swb.protocol.errors import AmbiguousRecipient, NotFound
from swb.protocol.ids import PathText, Who
from swb.protocol.text import one_line
from swb.repos.checkouts import find_checkout, repo_name

SHARED = ""
Cwd = Annotated[PathText | None, doc("A folder that tells the project, for a caller in none.")]


class FromProject(Request, kw_only=True):
    """A request whose bare names are looked for in its caller's project."""

    cwd: Cwd = None


Reader = Annotated[Who | None, doc("You, so that names mean your own project's.")]


def caller_of(sessions: Sessions, me: str | None, cwd: str | None) -> tuple[Mailbox | None, str]:
    """The caller's mailbox, if it named itself, and its project."""
    mailbox = sessions.caller(me) if me else None
    return mailbox, project_of(mailbox, cwd)


async def find_caller(
    sessions: Sessions, me: str | None, cwd: str | None
) -> tuple[Mailbox | None, str]:
    return caller_of(sessions, me, cwd)


def project_of(mailbox: Mailbox | None, cwd: str | None = None) -> str:
    if mailbox and mailbox.repo:
        return mailbox.repo
    checkout = find_checkout(cwd) if cwd else None
    return checkout.repo if checkout else SHARED


@lru_cache(1024)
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

    def owner(self, here: str, owners: Collection[str], *, anywhere: bool = False) -> str | None:
        """Which of the projects that have this name is meant, by someone in project `here`.

        A bare name is looked for in other projects only with `anywhere`, or if `here` is SHARED.
        """
        if self.project is not None:
            typed = self.project.lower()
            found = [each for each in owners if typed in (each.lower(), short_name(each))]
        elif here in owners or SHARED in owners:
            found = [each for each in owners if each in (here, SHARED)]
        else:
            found = list(owners) if anywhere or here == SHARED else []
        if here in found:
            return here
        if len(found) > 1:
            options = " or ".join(sorted(qualified(each, self.name, owners) for each in found))
            raise AmbiguousRecipient(f"{self.name!r} could be {options}. Say which.")
        return found[0] if found else None

    def project_to_create_in(self, here: str, known: Collection[str]) -> str:
        if self.project is None:
            return here
        if (found := self.owner(here, {here, SHARED, *known})) is None:
            raise NotFound(
                f"No session works in a project called {one_line(self.project)!r}. "
                "A name can't have a ':' other than the one after its project."
            )
        return found


def qualified(project: str, name: str, owners: Collection[str]) -> str:
    """The shortest form that means the same in every project."""
    short = short_name(project) or SHARED
    clash = any(other != project and short_name(other) == short for other in owners)
    return f"{project if clash else short}:{name}"


def label(project: str, name: str, here: str, owners: Collection[str]) -> str:
    """The shortest form that someone in project `here` can pass back."""
    bare = project == here or (project == SHARED and here not in owners)
    return name if bare else qualified(project, name, owners)
