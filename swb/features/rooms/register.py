"""The rooms' events and tables: which rooms there are, and who is in them."""

from collections.abc import Collection
from functools import lru_cache
from hashlib import sha256
from typing import Annotated, NamedTuple

from msgspec import Meta, json

from swb.features.sessions import Directory, Mailbox, Takeover
from swb.features.sessions.projects import short_name
from swb.log.keys import base32
from swb.node import Event, Feature, Node, Origin, folds, keep_highest, keep_lowest
from swb.protocol.ids import agent_id, host_of, whole
from swb.repos.addresses import repo_name

NAME = r"[\w.-]{1,100}"


class Room(NamedTuple):
    project: str
    name: str

    @property
    def id(self) -> str:
        """The agent id that its posts are addressed to. Every host derives the same one."""
        return _room_id(*self)

    @property
    def is_projects_own(self) -> bool:
        """Named after its project, whose sessions are members without joining."""
        return self.name == short_name(self.project)


@lru_cache(1024)
def _room_id(project: str, name: str) -> str:
    digest = base32(sha256(f"{project}:{name}".encode()).digest())
    return agent_id("room", "mesh", 0, digest[:20])


class Opened(Event, tag="room.opened"):
    """Hosts that are apart may both open a room. It is one room, and the first `about` stands."""

    audited = ("name",)
    project: str
    name: Annotated[str, Meta(pattern=whole(NAME))]
    about: str | None = None

    @property
    def topic(self) -> str:
        return f"room:{Room(self.project, self.name).id}"


class RoomMembershipChanged(Event, tag="mailbox.seated"):
    """A session joined or left. The highest stamp wins, and it is pruned with the mailbox."""

    audited = ("room", "mailbox", "joined")
    room: str
    mailbox: str
    joined: bool

    @property
    def topic(self) -> str:
        return f"mailbox:{self.mailbox}"


class RoomRegister(Feature):
    schema = (
        """CREATE TABLE rooms (
            id TEXT PRIMARY KEY, project TEXT NOT NULL, name TEXT NOT NULL, about TEXT,
            stamp TEXT NOT NULL
        ) WITHOUT ROWID""",
        "CREATE INDEX rooms_by_name ON rooms (name)",
        """CREATE TABLE room_members (
            room TEXT, mailbox TEXT, joined INTEGER NOT NULL, stamp TEXT NOT NULL,
            PRIMARY KEY (room, mailbox)
        ) WITHOUT ROWID""",
    )

    def setup(self, node: Node) -> None:
        self._directory = node.feature(Directory)
        self._directory.on_change.append(self._mailbox_changed)
        node.feature(Takeover).on_arrival.append(self._take_over)

    def reload(self) -> None:
        self._by_project: dict[str, list[str]] | None = None

    # Reading

    def by_id(self, room_id: str) -> Room | None:
        row = self.db.execute("SELECT project, name FROM rooms WHERE id = ?", (room_id,)).fetchone()
        return Room(*row) if row else None

    def project_of(self, room_id: str) -> str | None:
        return room.project if (room := self.by_id(room_id)) else None

    def parts(self, room: Room) -> list[Room]:
        """A room is stored under the address of whoever opened it, so it may be under several."""
        return [
            Room(each, repo_name(each) if room.is_projects_own else room.name)
            for each in sorted(self._directory.relatives.of(room.project))
        ]

    def about(self, room: Room) -> str | None:
        query = "SELECT stamp, about FROM rooms WHERE id = ?"
        rows = [row for part in self.parts(room) for row in self.db.execute(query, (part.id,))]
        return min(rows)[1] if rows else None

    def all(self, here: str) -> set[Room]:
        """Every room. Each project has one from the start, as does `here` even with no sessions."""
        own = {Room(each, name) for each in self._projects(here) if (name := short_name(each))}
        return own | {Room(*row) for row in self.db.execute("SELECT project, name FROM rooms")}

    def owners(self, name: str, here: str) -> set[str]:
        """The projects that have a room of this name."""
        rows = self.db.execute("SELECT project FROM rooms WHERE name = ?", (name,))
        addresses = {a for each in self._projects(here) for a in self._directory.relatives.of(each)}
        own = {project for project in addresses if short_name(project) == name}
        return own | {project for (project,) in rows}

    def _projects(self, here: str) -> list[str]:
        return [*self.sessions_by_project(), here]

    def sessions_by_project(self) -> dict[str, list[str]]:
        """The mailboxes of the sessions that have not ended, by project."""
        if self._by_project is None:
            self._by_project = {}
            for mailbox in self._directory.mailboxes.values():
                if mailbox.repo and not mailbox.ended:
                    self._by_project.setdefault(mailbox.repo, []).append(mailbox.id)
        return self._by_project

    def members(self, room: Room) -> list[Mailbox]:
        """One that joined stays a member after it ends, until another session takes its name."""
        memberships = {
            mailbox: True
            for part in (self.parts(room) if room.is_projects_own else ())
            for mailbox in self.sessions_by_project().get(part.project, [])
        }
        memberships.update(self._choices(room))
        found = (
            self._directory.mailboxes.get(each) for each, joined in memberships.items() if joined
        )
        return [
            m for m in found if m and not m.successor and m.host not in self.node.members.removed
        ]

    def is_member(self, room: Room, mailbox: Mailbox) -> bool:
        if choices := self._choices(room, mailbox.id):
            return choices[mailbox.id]
        return room.is_projects_own and self._directory.relatives.are_one(
            mailbox.repo, room.project
        )

    def in_projects(self, projects: Collection[str]) -> list[Room]:
        """Those that have been opened."""
        query = "SELECT project, name FROM rooms WHERE project IN (SELECT value FROM json_each(?))"
        return [Room(*row) for row in self.db.execute(query, (json.encode(projects).decode(),))]

    def joined_by(self, mailbox: Mailbox) -> list[Room]:
        rows = self.db.execute(
            "SELECT project, name FROM room_members JOIN rooms ON id = room WHERE mailbox = ?",
            (mailbox.id,),
        )
        return [room for row in rows.fetchall() if self.is_member(room := Room(*row), mailbox)]

    def _choices(self, room: Room, only: str | None = None) -> dict[str, bool]:
        """By mailbox: whether it last joined, or left."""
        query = "SELECT stamp, mailbox, joined FROM room_members WHERE room = ?"
        query, more = (f"{query} AND mailbox = ?", [only]) if only else (query, [])
        rows = [
            row for part in self.parts(room) for row in self.db.execute(query, (part.id, *more))
        ]
        return {mailbox: bool(joined) for _, mailbox, joined in sorted(rows)}

    def _take_over(self, old: Mailbox, new: Mailbox) -> None:
        query = "SELECT room, joined FROM room_members WHERE mailbox = ? ORDER BY stamp"
        for room_id, joined in self.db.execute(query, (old.id,)).fetchall():
            self.node.emit(RoomMembershipChanged(room_id, new.id, bool(joined)))

    # The fold

    def _mailbox_changed(self, before: Mailbox | None, mailbox: Mailbox) -> None:
        if not before or (before.repo, before.ended) != (mailbox.repo, mailbox.ended):
            self._by_project = None

    @folds
    def _opened(self, event: Opened, origin: Origin) -> None:
        room = Room(event.project, event.name)
        row = {"id": room.id, "project": room.project, "name": room.name, "about": event.about}
        keep_lowest(self.db, "rooms", by="stamp", stamp=origin.stamp, **row)

    @folds
    def _membership_changed(self, event: RoomMembershipChanged, origin: Origin) -> None:
        if host_of(event.mailbox) == origin.host:
            row = {"room": event.room, "mailbox": event.mailbox, "joined": event.joined}
            keep_highest(self.db, "room_members", by="stamp", stamp=origin.stamp, **row)

    def forget(self, topic: str) -> None:
        # Only memberships. A room is never pruned, because a host that is away may be joining it.
        mailbox = topic.removeprefix("mailbox:")
        self.db.execute("DELETE FROM room_members WHERE mailbox = ?", (mailbox,))
