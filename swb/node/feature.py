"""A feature owns some events, the tables folded from them, and the operations on them."""

import sqlite3
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from swb.log.projection import Event, Projection

if TYPE_CHECKING:
    from swb.node.node import Node


class Searchable(NamedTuple):
    """One topic as search sees it: the text to index, and the details that a hit shows."""

    kind: str
    id: str
    title: str  # Shown, and not searched.
    sender: str
    project: str
    at_ms: int
    authors: list[str]  # Their mailboxes.
    heading: str  # Searched, like the body.
    body: str
    boost_heading: bool = True  # Whether a match in the heading puts it ahead of other hits.
    thread_id: str | None = None
    room_id: str | None = None
    readers: Sequence[str] = ()  # Who finds it, besides operators. See `Viewer.is_among`.


class Feature(Projection):
    """Reach an earlier feature with `node.feature(Sessions)`, and offer later ones callbacks."""

    config_table: ClassVar[str | None] = None  # Its own `[table]` in config.toml.
    # The kinds of thing that `searchable` gives, and the events that change one.
    search_kinds: ClassVar[Sequence[str]] = ()
    search_events: ClassVar[Sequence[type[Event]]] = ()

    def __init__(self, node: "Node") -> None:
        self.node = node
        self.setup(node)

    def setup(self, node: "Node") -> None:
        """Find the features that it uses, and add its callbacks. Its tables may not exist yet."""

    @property
    def db(self) -> sqlite3.Connection:
        """Inside a write, it sees that write. Outside, it sees only what is committed."""
        return self.node.log.db

    async def start(self) -> None:
        """Runs once, before the host serves anyone."""

    async def tick(self) -> None:
        """Runs about once a second. It must be cheap, and write only when there is news."""

    def is_erasing(self) -> bool:
        """Whether a file of its own may still hold text that `blanked` told it of."""
        return False

    def recap(self, session: Any, /) -> list[str]:
        """Lines on a session's open work, for when it starts or is compacted. Takes a `Mailbox`."""
        return []

    def already_logged(self, request: object) -> object:
        """What is stored of the thing that a request repeats or edits: texts, lists or structs.

        A secret that is already there is no reason to refuse the request.
        """
        return None

    def searchable(self, topic: str, event: Event | None) -> Searchable | None:
        """What to index for a topic that `event` changed. `event` is None after pruning."""
        return None
