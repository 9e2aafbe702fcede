"""Everyone's mail, as the operator sees it. Reading it here shows nothing to any session."""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, json

from swb.features.mail import Mail, State
from swb.features.rooms import Rooms
from swb.features.sessions import NOTICES, OPERATOR
from swb.features.sessions.projects import SHARED
from swb.node.feature import Feature
from swb.node.node import Node
from swb.node.operations import Answer, Request, doc, operation
from swb.protocol.envelope import Envelope
from swb.protocol.errors import NotFound
from swb.protocol.ids import Cursor, Ulid, Who
from swb.protocol.text import one_line

# No index orders threads by activity, as every send would pay for it. We walk back along the log
# instead, a slice at a time, and give a cursor when we have gone far enough for one request.
SLICE_EVENTS = 500
MOST_SLICES = 100
MOST_MESSAGES = 3000
PREVIEW_CHARS = 140


class _Index(NamedTuple):
    """A table that lists a conversation's messages in the order in which every host has them."""

    table: str
    key: str
    order: str


_THREAD = _Index("messages", "thread_id", "seq")
_ROOM = _Index("posts", "room", "stamp")


class ListThreads(Request):
    session: Annotated[Who | None, doc("Only mail to or from this session.")] = None
    before: Annotated[Cursor | None, doc("The last answer's `older`.")] = None
    limit: Annotated[int, Meta(ge=1, le=200), doc("At most this many.")] = 40


class ThreadRow(Struct, omit_defaults=True):
    thread_id: str
    sender: str  # Of its latest message, like the fields below.
    recipient: str
    preview: str
    at: datetime
    ticket: str
    state: State
    seq: int
    for_you: bool = False


class ThreadList(Answer):
    threads: list[ThreadRow]
    older: int | None


class ReadPage(Request, kw_only=True):
    up_to: Annotated[Ulid | None, doc("End at this message, and not at the latest.")] = None
    around: Annotated[Ulid | None, doc("Or end a little after this one.")] = None
    limit: Annotated[int, Meta(ge=1, le=500), doc("About this many.")] = 60


class ViewThread(ReadPage):
    thread_id: Annotated[Ulid, doc("The thread's id.")]


class ViewRoom(ReadPage):
    room: Annotated[Who, doc("#name, or #project:name.")]


class Entry(Struct, omit_defaults=True):
    envelope: Envelope
    sender: str
    recipient: str
    state: State
    for_you: bool = False  # It is for this host's operator, or mentions them, and is unacked.


class Conversation(Answer):
    entries: list[Entry]
    earlier: str | None  # The `up_to` of the page before.
    has_later: bool


class Conversations(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._mail = node.feature(Mail)
        self._inboxes = self._mail.inboxes
        self._rooms = node.feature(Rooms)
        self.operator = f"{node.host}.{OPERATOR}"

    @operation(read_only=True, mcp=False)
    async def overview_threads(self, request: ListThreads) -> ThreadList:
        """List the threads of every session, the most recently active first."""
        mailbox = self._mail.directory.recipient(request.session).id if request.session else None
        latest: dict[str, int] = {}
        older, seen = None, 0
        async for rows, slice_start in self.walk_back(request.before, mailbox):
            for local_id, thread_id in rows:
                if thread_id not in latest and len(latest) == request.limit:
                    return ThreadList(self._rows(latest), local_id + 1)
                latest.setdefault(thread_id, local_id)
            older, seen = slice_start, seen + len(rows)
            if seen >= MOST_MESSAGES:
                break
        return ThreadList(self._rows(latest), older)

    @operation(read_only=True, mcp=False)
    async def overview_thread(self, request: ViewThread) -> Conversation:
        """Read a page of a thread, with each message's delivery state."""
        page = self._page(_THREAD, request.thread_id.upper(), request)
        if not page.entries:
            raise NotFound(f"No thread {request.thread_id} is on this host. It may be pruned.")
        return page

    @operation(read_only=True, mcp=False)
    async def overview_room(self, request: ViewRoom) -> Conversation:
        """Read a page of a room, with each post's delivery state."""
        return self._page(_ROOM, self._rooms.find(request.room, SHARED).id, request)

    def _page(self, index: _Index, key: str, request: ReadPage) -> Conversation:
        rows = f"SELECT {index.order}, topic, local_id FROM {index.table} WHERE {index.key} = ?"
        place = f"({index.order}, topic)"
        later: list[tuple[object, str, int]] = []
        bound: tuple[object, ...] = ()
        if anchor := (request.up_to or request.around or "").upper():
            # The unary plus makes SQLite look the message up by its topic.
            where = f"SELECT {index.order}, topic FROM {index.table} WHERE +{index.key} = ? "
            topics = (f"mail:{anchor}:", f"mail:{anchor};")
            found = self.db.execute(where + "AND topic > ? AND topic < ?", (key, *topics))
            bound = found.fetchone() or ()
        most_later = 0 if request.up_to else request.limit // 2
        if bound:
            query = f"{rows} AND {place} > (?, ?) ORDER BY 1, 2 LIMIT ?"
            later = self.db.execute(query, (key, *bound, most_later + 1)).fetchall()
            rows += f" AND {place} <= (?, ?)"
        query = f"{rows} ORDER BY 1 DESC, 2 DESC LIMIT ?"
        earlier = self.db.execute(query, (key, *bound, request.limit + 1)).fetchall()
        page = [row[2] for row in (*reversed(earlier[: request.limit]), *later[:most_later])]
        operator = self._mail.directory.mailboxes[self.operator]
        self._inboxes.mark_shown(self.operator, self._mail.entries_among(operator, page))
        return Conversation(
            [self.entry(local_id) for local_id in page],
            earlier[-1][1].split(":")[1] if len(earlier) > request.limit else None,
            len(later) > most_later,
        )

    async def walk_back(
        self, before: int | None, mailbox: str | None
    ) -> AsyncIterator[tuple[list[tuple[int, str]], int | None]]:
        """Direct mail in slices of (local id, thread id), newest first, each with its cursor."""
        # JSON escapes the quotes in a body, so no text can pass for one of these.
        wanted, post = json.encode(mailbox or self.operator), b'"room":"'
        # With no mailbox named, all is wanted but swb's own notices to sessions.
        notice = b"" if mailbox else b'"from":"%s:' % NOTICES.encode()
        high = self._event_before(before or 2**53)
        for _ in range(MOST_SLICES):
            if high is None:
                return
            low = high - SLICE_EVENTS
            rows = self.db.execute(
                "SELECT e.id, thread_id FROM events e CROSS JOIN messages m "
                "WHERE e.id BETWEEN ? AND ? AND +e.topic GLOB 'mail:*' "
                "AND (NOT instr(e.body, ?) OR instr(e.body, ?)) AND NOT instr(e.body, ?) "
                "AND m.topic = e.topic AND m.local_id = e.id ORDER BY e.id DESC",
                (low, high, notice, wanted, post),
            ).fetchall()
            high = self._event_before(low)
            yield rows, low if high else None
            await asyncio.sleep(0)

    def entry(self, local_id: int) -> Entry:
        sent = self._inboxes.read(local_id)
        envelope, label = sent.envelope, self._mail.label
        filed = self._inboxes.entry(self.operator, local_id)
        for_you = bool(filed and (filed.wakes or not envelope.room))
        recipient = envelope.room or label(envelope.to)
        return Entry(envelope, label(envelope.from_), recipient, self._inboxes.state(sent), for_you)

    def _event_before(self, local_id: int) -> int | None:
        query = "SELECT max(id) FROM events WHERE id < ?"
        found: int | None = self.db.execute(query, (local_id,)).fetchone()[0]
        return found

    def _rows(self, latest: dict[str, int]) -> list[ThreadRow]:
        return [_row(self.entry(local_id)) for local_id in latest.values()]


def _row(entry: Entry) -> ThreadRow:
    message = entry.envelope
    return ThreadRow(
        message.thread_id,
        entry.sender,
        entry.recipient,
        one_line(message.body[: 4 * PREVIEW_CHARS], PREVIEW_CHARS),
        message.sent_at,
        message.ticket,
        entry.state,
        message.seq,
        entry.for_you,
    )
