"""What is searchable of a message, a document and a task."""

from typing import Literal, NamedTuple

from msgspec import Struct

from swb.features.documents import Versions
from swb.features.mail import Mail, Sent
from swb.features.rooms import RoomRegister
from swb.features.search.index import facet
from swb.features.sessions.projects import project_of, short_name
from swb.features.tasks import Board
from swb.features.tasks.events import Noted, Opened
from swb.node.node import Node

Kind = Literal["mail", "room", "doc", "task"]


class Card(Struct, array_like=True, gc=False):
    """What a hit shows of an entry."""

    kind: Kind
    id: str
    title: str
    sender: str
    project: str
    at_ms: int
    thread_id: str | None = None
    room_id: str | None = None


class Item(NamedTuple):
    card: Card
    authors: list[str]  # Their mailboxes.
    title: str
    body: str

    def facets(self) -> str:
        card = self.card
        found = [facet("kind", card.kind), *(facet("by", author) for author in self.authors)]
        if name := short_name(card.project):
            found += (facet("project", name), facet("project", card.project.lower()))
        if card.room_id:
            found.append(facet("room", card.room_id))
        return " ".join(found)


class Sources:
    """Reads a topic as it is now. None means that there is nothing to find any more."""

    def __init__(self, node: Node) -> None:
        self._log = node.log
        self._mail = node.feature(Mail)
        self._directory = self._mail.directory
        self._rooms = node.feature(RoomRegister)
        self._versions = node.feature(Versions)
        self._board = node.feature(Board)

    def read(self, topic: str) -> Item | None:
        match topic.partition(":"):
            case "doc", _, _:
                return self._document(topic)
            case "task", _, task_id:
                return self._task(task_id)
        row = self._log.db.execute("SELECT local_id FROM messages WHERE topic = ?", (topic,))
        return next((self.message(self._log.event(local_id, Sent)) for (local_id,) in row), None)

    def message(self, sent: Sent) -> Item:
        envelope = sent.envelope
        room = self._rooms.by_id(envelope.to) if envelope.room else None
        card = Card(
            "room" if envelope.room else "mail",
            envelope.msg_id,
            envelope.room or f"to {self._mail.label(envelope.to)}",
            self._mail.label(envelope.from_),
            room.project if room else project_of(self._directory.mailboxes.get(sent.sender)),
            int(envelope.sent_at.timestamp() * 1000),
            envelope.thread_id,
            envelope.to if envelope.room else None,
        )
        ticket = "" if envelope.ticket == "none" else envelope.ticket
        return Item(card, [sent.sender], ticket, envelope.body)

    def _document(self, topic: str) -> Item | None:
        current = self._versions.current(topic)
        if not current:
            return None
        new = current[0]
        card = Card("doc", new.reference, new.name, new.author_name, new.project, new.wall_ms)
        text = "\n".join(map(self._versions.text, current))
        return Item(card, [version.author for version in current], new.name, text)

    def _task(self, task_id: str) -> Item | None:
        task = self._board.stored(task_id)
        if task is None or task.deleted or task.status == "unknown":
            return None
        spec, attempt = task.spec, task.deciding
        texts: list[str | None] = []
        if task.has_brief:
            texts.append(self._log.event(task.local_opened_id, Opened).description)
        texts += [self._log.event(note_id, Noted).text for note_id in task.local_note_ids]
        authors = [spec.creator]
        if attempt:
            texts += (attempt.summary, attempt.reason, self._board.result(attempt))
            authors.append(attempt.holder)
        project = project_of(self._directory.mailboxes.get(spec.creator))
        creator = self._mail.label(spec.created_by)
        card = Card("task", task.id, spec.title, creator, project, task.updated_ms)
        # With the title, for a snippet when nothing else matches. A reason repeats its note.
        body = "\n".join(dict.fromkeys(filter(None, [spec.title, *texts])))
        return Item(card, authors, spec.title, body)
