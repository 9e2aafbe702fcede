"""The request and answer of `search`."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

from swb.features.sessions.projects import FromProject, Reader
from swb.node import SELF_EVIDENT, Answer, Block, Line, doc
from swb.protocol.ids import Cursor, Who


class Find(FromProject):
    query: Annotated[str, Meta(max_length=1000), doc('Words, "a phrase", prefix*.'), SELF_EVIDENT]
    me: Reader = None
    kind: Annotated[str | None, doc("Only this kind, such as mail, room, doc or task.")] = None
    sender: Annotated[Who | None, doc("Only what this session wrote.")] = None
    room: Annotated[Who | None, doc("Only this room's posts.")] = None
    project: Annotated[Who | None, doc("Only this repository's.")] = None
    since: Annotated[
        Annotated[str, Meta(max_length=64)] | None,
        doc("Only newer than an age such as 30m, 2h or 7d, a date, or a time (RFC 3339)."),
    ] = None
    limit: Annotated[int, Meta(ge=1, le=100), doc("At most this many.")] = 20
    cursor: Annotated[Cursor | None, doc("The last answer's next_cursor.")] = None


class Hit(Struct, omit_defaults=True):
    kind: str
    id: str  # A msg_id, a document's name or a task_id.
    title: str
    sender: str
    at: datetime
    snippet: str
    matches: list[tuple[int, int]]  # Where in the snippet, in code points.
    project: str | None = None
    thread_id: str | None = None


class Hits(Answer):
    hits: list[Hit]
    next_cursor: int | None
    warning: str | None = None

    def view(self) -> Iterable[Block]:
        for hit in self.hits:
            when = f"{hit.at.astimezone():%b %d %H:%M}"
            yield Line(f"{hit.kind}  {hit.title}  by {hit.sender}  {when}", "bold")
            place = f"thread {hit.thread_id}" if hit.thread_id else hit.id
            yield Line("  ".join(filter(None, [place, hit.project and f"in {hit.project}"])), "dim")
            yield Line(f"  {hit.snippet}\n", marks=[(a + 2, b + 2) for a, b in hit.matches])
        if not self.hits:
            yield Line("Nothing found.", "dim")
        if self.next_cursor:
            yield Line(f"More: add --cursor {self.next_cursor}", "dim")
        if self.warning:
            yield Line(self.warning, "yellow")
