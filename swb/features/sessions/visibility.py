"""What a session may see: its own mail, and the rooms, documents and tasks of its project.

Each thing lists its readers, and a session sees it if it is one of them. A reader is a mailbox's
id, a `project_reader`, or a topic, such as a room's, that a feature has granted to the session.
An operator sees everything. docs/privacy.md has the rules as users meet them.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property

from swb.features.sessions.directory import Mailbox
from swb.features.sessions.feature import Sessions
from swb.features.sessions.projects import SHARED, Scope, ScopedName, find_project, project_of
from swb.node import Feature, Node

# Sessions in different projects need these to find and to avoid each other.
PUBLIC_TOPICS = ("host", "mailbox", "claim", "team")


def project_reader(project: str) -> str:
    return f"project:{project}"


class Visibility(Feature):
    def setup(self, node: Node) -> None:
        self._sessions = node.feature(Sessions)
        self.directory = self._sessions.directory
        # By a topic's first word: whether a session sees it. With no rule, only operators do.
        self.rules: dict[str, Callable[[Viewer, str], bool]] = {}
        # Each gives the topics that it opens to a session, such as the rooms that it has joined.
        self.grants: list[Callable[[Viewer], Iterable[str]]] = []

    def viewer(self, mailbox: Mailbox | None) -> "Viewer":
        return Viewer(self, mailbox, project_of(mailbox))

    def of_caller(self, me: str | None) -> "Viewer":
        """A caller that names no session is the operator. `api/access.py` names it for others."""
        return self.viewer(self._sessions.caller(me) if me else None)

    async def of_caller_in(
        self, me: str | None, cwd: str | None, making: ScopedName | None = None
    ) -> "Viewer":
        """The same, where `cwd` gives the project of a caller that has none."""
        mailbox = self._sessions.caller(me) if me else None
        return Viewer(self, mailbox, await find_project(self._sessions, mailbox, cwd, making))


class Viewer:
    """One caller's view. It remembers what it has looked up, so make a new one after a wait."""

    def __init__(self, visibility: Visibility, me: Mailbox | None, project: str) -> None:
        self._visibility = visibility
        self.me = me
        self.project = project
        self.sees_all = me is None or me.is_operator

    def sees(self, topic: str) -> bool:
        """Whether it may read a topic, such as a `Sent.topic` or "task:ID"."""
        kind = topic.partition(":")[0]
        if self.sees_all or kind in PUBLIC_TOPICS:
            return True
        rule = self._visibility.rules.get(kind)
        return rule is not None and rule(self, topic)

    def is_among(self, readers: Collection[str]) -> bool:
        if self.me is None or self.sees_all or self.me.id in readers:
            return True
        return not self.as_readers.isdisjoint(readers)

    def sees_project(self, project: str) -> bool:
        return self.sees_all or project in self.projects

    @property
    def scope(self) -> Scope:
        return Scope(self.project, self._visibility.directory.relatives)

    @cached_property
    def projects(self) -> frozenset[str]:
        """Its own under every address, and the shared one."""
        return self._visibility.directory.relatives.of(self.project) | {SHARED}

    @cached_property
    def mailboxes(self) -> set[str]:
        """Its own, and those of the sessions whose name it inherited in the same checkout."""
        return {self.me.id, *self._visibility.directory.predecessors(self.me)} if self.me else set()

    @cached_property
    def as_readers(self) -> set[str]:
        """Every reader that stands for this session."""
        granted = (topic for grant in self._visibility.grants for topic in grant(self))
        return {*self.mailboxes, *map(project_reader, self.projects), *granted}
