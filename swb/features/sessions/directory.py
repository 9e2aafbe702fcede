"""Every mailbox in the mesh, and how a name or an agent id leads to one."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct, field, json

from swb.features.sessions.moves import Moves
from swb.features.sessions.repositories import Repositories
from swb.node import Event, Feature, Node, Origin, folds, keep_highest
from swb.protocol import ids
from swb.protocol.errors import AmbiguousRecipient, Forbidden, UnknownRecipient, Unregistered
from swb.protocol.ids import AgentId, Name, host_of
from swb.protocol.limits import KEEP_ABANDONED_DAYS
from swb.protocol.tags import tags_of
from swb.protocol.text import as_name, one_line, suggestion
from swb.repos.checkouts import Checkout
from swb.system.processes import Started

OPERATOR = "operator"
# The sender of notices, such as "your message expired". It has no mailbox.
NOTICES = "swb"
# Of a name that comes from a folder. It leaves room for a number.
MAX_FOLDER_NAME = 48
# Follows the host in the id of a token's mailbox, and starts the id of every session bound to it.
TOKEN = "token-"


def token_session_id(mailbox_id: str, session_id: str) -> str:
    """The id under which a token's holder is registered, which can't be any other session's."""
    prefix = f"{mailbox_id.partition('.')[2]}."
    return prefix + session_id.removeprefix(prefix)


class Mailbox(Struct, frozen=True, omit_defaults=True, gc=False):
    """What mail and claims belong to, with the session that is bound to it now."""

    id: str
    agent_id: AgentId
    name: Name
    proc_start: str | None = None
    process: Started | None = None  # Set if its process is watched. Otherwise a lease applies.
    cwd: str | None = None
    checkout: Checkout | None = None
    summary: str | None = None
    model: str | None = None
    capabilities: tuple[str, ...] = ()
    # "ended" is a clean end. A "crashed" one's process died, and a "lapsed" one's lease ran out.
    ended: Literal["ended", "crashed", "lapsed"] | None = None
    # The mailbox that took this one's name after it ended. On another host, it moved there.
    successor: str | None = field(name="heir", default=None)
    headless: bool = False  # Only scripts have run its conversation.

    @property
    def host(self) -> str:
        return host_of(self.id)

    @property
    def harness(self) -> str:
        return self.agent_id.partition(":")[0]

    @property
    def pid(self) -> int:
        return int(self.agent_id.split(":")[2])

    @property
    def session_id(self) -> str:
        return self.agent_id.rpartition(":")[2]

    @property
    def is_operator(self) -> bool:
        return self.id == f"{self.host}.{OPERATOR}"

    @property
    def has_token(self) -> bool:
        """Whether it belongs to an agent's token, which fixes its name and its project."""
        return self.id.startswith(f"{self.host}.{TOKEN}")

    @property
    def own_session_id(self) -> str:
        """As its harness knows it."""
        return self.session_id.partition(".")[2] if self.has_token else self.session_id

    @property
    def keeps_name(self) -> bool:
        """One that has moved does, so that mail to that name can follow it."""
        return not self.successor or host_of(self.successor) != self.host

    @property
    def place(self) -> str | None:
        """Its checkout, or else its folder."""
        return self.checkout.root if self.checkout else self.cwd

    @property
    def repo(self) -> str | None:
        return self.checkout.repo if self.checkout else None

    @property
    def tags(self) -> frozenset[str]:
        return tags_of(self.model, self.capabilities, self.harness)


class MailboxUpdated(Event, tag="mailbox.bound"):
    """A mailbox's whole state. The highest stamp wins."""

    audited = ("mailbox.agent_id", "mailbox.name", "mailbox.ended")
    mailbox: Mailbox

    @property
    def topic(self) -> str:
        return f"mailbox:{self.mailbox.id}"

    def gist(self) -> str:
        box = self.mailbox
        return f"{box.name} ({box.agent_id}) {box.ended or box.summary or ''}"


class Directory(Feature):
    schema = (
        """CREATE TABLE mailboxes (
            id TEXT PRIMARY KEY, stamp TEXT NOT NULL, state BLOB NOT NULL
        ) WITHOUT ROWID""",
        """CREATE TABLE agent_ids (
            mailbox TEXT, agent_id TEXT, stamp TEXT NOT NULL, PRIMARY KEY (mailbox, agent_id)
        ) WITHOUT ROWID""",
    )

    def setup(self, node: Node) -> None:
        self.relatives = node.feature(Repositories).relatives
        self._moves = node.feature(Moves)
        # Called from the fold with the old state and the new, for any host's mailbox.
        self.on_change: list[Callable[[Mailbox | None, Mailbox], None]] = []
        # Each gives the days for which its feature needs an ended mailbox to be kept.
        self.keepers: list[Callable[[Mailbox], int]] = []

    def reload(self) -> None:
        self.mailboxes: dict[str, Mailbox] = {}
        self.stamps: dict[str, str] = {}
        self._rosters: dict[tuple[frozenset[str], bool], list[tuple[str, Mailbox]]] = {}
        self._by_name: dict[str, dict[str, None]] = {}
        # Every agent id that was ever bound, with its latest stamp and mailbox on each host.
        self._by_agent_id: dict[str, dict[str, tuple[str, str]]] = {}
        self._by_session: dict[tuple[str, str, str], tuple[str, str]] = {}
        for stamp, state in self.db.execute("SELECT stamp, state FROM mailboxes").fetchall():
            self._remember(json.decode(state, type=Mailbox), stamp)
        for row in self.db.execute("SELECT mailbox, agent_id, stamp FROM agent_ids").fetchall():
            self._remember_agent_id(*row)

    @property
    def operator(self) -> Mailbox:
        """This host's."""
        host, name = self.node.host, self.node.name
        return Mailbox(f"{host}.{OPERATOR}", ids.agent_id(OPERATOR, name, 0, "shell"), OPERATOR)

    def label(self, mailbox: Mailbox) -> str:
        return f"{mailbox.name}@{self.node.members.name(mailbox.host)}"

    def local(self) -> list[Mailbox]:
        return [mailbox for mailbox in self.mailboxes.values() if mailbox.host == self.node.host]

    def roster(self, repo: str | None, *, ended: bool) -> list[tuple[str, Mailbox]]:
        """(sort key, mailbox) pairs in order: those of `repo` first, and then by name."""
        ours = self.relatives.of(repo) if repo else frozenset()
        if (ours, ended) not in self._rosters:
            self._rosters[ours, ended] = sorted(
                (f"{int(mailbox.repo not in ours)}/{mailbox.name}/{mailbox.id}", mailbox)
                for mailbox in self.mailboxes.values()
                if ended or not mailbox.ended
            )
        return self._rosters[ours, ended]

    def by_agent_id(self, agent_id: str) -> Mailbox | None:
        if not (by_host := self._by_agent_id.get(agent_id)):
            return None
        # Any host can log any id, but only the host that an id names may answer to it.
        name, members = agent_id.split(":")[1], self.node.members
        if len(by_host) == 1 and members.name(only := next(iter(by_host))) == name:
            return self.mailboxes.get(by_host[only][1])
        hosts = [member.id for member in members.named(name)] or [*by_host]
        _, found = max((by_host[host] for host in hosts if host in by_host), default=("", ""))
        return self.mailboxes.get(found)

    def by_session(self, harness: str, session_id: str) -> Mailbox | None:
        """The mailbox on this host that a session was last bound to, under any pid."""
        _, found = self._by_session.get((self.node.host, harness, session_id), ("", ""))
        return self.mailboxes.get(found)

    def holder_of(self, name: str, host: str) -> Mailbox | None:
        named = [mailbox for mailbox in self._named(name) if mailbox.host == host]
        return max(named, key=lambda m: (not m.ended, self.stamps[m.id]), default=None)

    def last_successor(self, mailbox: Mailbox) -> Mailbox:
        """The last of its successors, or itself if it has none."""
        return self._last(mailbox, self._successor)

    def after_moves(self, mailbox: Mailbox) -> Mailbox:
        """The mailbox that the same session has now, on whichever host."""
        return self._last(mailbox, self.moved_to)

    def moved_to(self, mailbox: Mailbox) -> str | None:
        """The target's word comes first, since the source may have gone to sleep."""
        as_logged = mailbox.successor if mailbox.keeps_name else None
        return self._moves.moved_to.get(mailbox.id, as_logged)

    def _successor(self, mailbox: Mailbox) -> str | None:
        return self._moves.moved_to.get(mailbox.id, mailbox.successor)

    def _last(self, mailbox: Mailbox, step: Callable[[Mailbox], str | None]) -> Mailbox:
        seen = {mailbox.id}
        while (later := self.mailboxes.get(step(mailbox) or "")) and later.id not in seen:
            seen.add(later.id)
            mailbox = later
        return mailbox

    def predecessors(self, mailbox: Mailbox) -> set[str]:
        """The ids of the mailboxes whose chain of successors leads to this one."""
        earlier: dict[str, list[str]] = {}
        for each in self.mailboxes.values():
            if successor := self._successor(each):
                earlier.setdefault(successor, []).append(each.id)
        found = [mailbox.id]
        for mailbox_id in found:
            found += earlier.pop(mailbox_id, ())
        return set(found) - {mailbox.id}

    def is_gone(self, mailbox: Mailbox) -> bool:
        has_moved = mailbox.id in self._moves.moved_to
        return bool(mailbox.ended) or has_moved or mailbox.host in self.node.members.removed

    def recipient(self, who: str, near: Mailbox | None = None) -> Mailbox:
        """The mailbox that `who` means. A bare name is looked for in `near`'s project first."""
        if found := self._find(who, near):
            return self.after_moves(found)
        members, host_name = self.node.members, who.rpartition("@")[2].strip().lower()
        if "@" in who and not members.named(host_name):
            for host in members.removed:
                if members.name(host).lower() == host_name:
                    raise self.removed_error(host)
        raise UnknownRecipient(
            f"No session is called {one_line(who)!r}.{self._closest(who)} `peers` lists them."
        )

    def removed_error(self, host: str) -> UnknownRecipient:
        name = self.node.members.name(host)
        return UnknownRecipient(f"{name} was removed from the mesh. `peers` lists who is left.")

    def own(self, who: str) -> Mailbox:
        """The mailbox that a caller on this host says it is."""
        found = (
            self.by_agent_id(who) or self.holder_of(who, self.node.host) or self._find(who, None)
        )
        if found:
            if found.host == self.node.host:
                return found
            host = self.node.members.name(found.host)
        elif who.count(":") == 3:
            host = who.split(":")[1]
        else:
            host = who.partition("@")[2]
        if found or host.lower() not in ("", self.node.name.lower()):
            raise Forbidden(
                f"{one_line(who)!r} belongs to host {one_line(host)!r} and this is "
                f"{self.node.name!r}. A host speaks only for its own sessions."
            )
        raise Unregistered(
            f"No session {one_line(who)!r} is registered here.{self._closest(who)} "
            "Call `register` first, or run `swb whoami --register`."
        )

    def _find(self, who: str, near: Mailbox | None) -> Mailbox | None:
        who = who.strip()
        if ":" in who:
            return self.by_agent_id(who.removeprefix("ag:") if who.count(":") == 4 else who)
        name, _, host_name = who.removeprefix("@").partition("@")
        if not who.isascii():  # Such as the folder that a session is named after.
            name, host_name = as_name(name)[:MAX_FOLDER_NAME], as_name(host_name)
        members = self.node.members
        if host_name:
            hosts = [member.id for member in members.named(host_name)]
        elif name.lower() == OPERATOR:
            hosts = [self.node.host]
        else:
            hosts = [h for h in {m.host: None for m in self._named(name)} if members.is_member(h)]
        holders = filter(None, (self.holder_of(name, host) for host in hosts))
        found = [*{mailbox.id: mailbox for mailbox in map(self.after_moves, holders)}.values()]
        if near and near.repo:
            found = [m for m in found if self.relatives.are_one(m.repo, near.repo)] or found
        found = [mailbox for mailbox in found if not mailbox.ended] or found
        if len(found) > 1:
            labels = sorted(self.label(mailbox) for mailbox in found)
            options = labels if len(set(labels)) == len(labels) else [m.agent_id for m in found]
            raise AmbiguousRecipient(f"{who!r} could be {' or '.join(options)}. Say which.")
        return found[0] if found else None

    def _named(self, name: str) -> list[Mailbox]:
        return [self.mailboxes[found] for found in self._by_name.get(name.lower(), ())]

    def _closest(self, who: str) -> str:
        known = [m for m in self.mailboxes.values() if not m.successor]
        if ":" in who:
            # Agent ids are long and alike, and comparing thousands would stall the daemon.
            return suggestion(who, [m.agent_id for m in known if not m.ended][-200:])
        if "@" in who:
            return suggestion(who, {self.label(mailbox) for mailbox in known})
        return suggestion(who, self._by_name)

    # The fold

    @folds
    def _updated(self, event: MailboxUpdated, origin: Origin) -> None:
        mailbox, stamp = event.mailbox, origin.stamp
        if mailbox.host != origin.host:
            return
        row = {"mailbox": mailbox.id, "agent_id": mailbox.agent_id, "stamp": stamp}
        keep_highest(self.db, "agent_ids", by="stamp", **row)
        self._remember_agent_id(mailbox.id, mailbox.agent_id, stamp)
        state = json.encode(mailbox)
        if keep_highest(self.db, "mailboxes", by="stamp", id=mailbox.id, stamp=stamp, state=state):
            before = self._unlist(mailbox.id)
            self._remember(mailbox, stamp)
            self.node.changed("sessions")
            for listener in self.on_change:
                listener(before, mailbox)

    def _remember(self, mailbox: Mailbox, stamp: str) -> None:
        self.mailboxes[mailbox.id] = mailbox
        self.stamps[mailbox.id] = stamp
        if mailbox.keeps_name:
            self._by_name.setdefault(mailbox.name.lower(), {})[mailbox.id] = None

    def _remember_agent_id(self, mailbox: str, agent_id: str, stamp: str) -> None:
        harness, _, _, session_id = agent_id.split(":")
        session, entry = (host_of(mailbox), harness, session_id), (stamp, mailbox)
        by_host = self._by_agent_id.setdefault(agent_id, {})
        by_host[host_of(mailbox)] = max(entry, by_host.get(host_of(mailbox), entry))
        self._by_session[session] = max(entry, self._by_session.get(session, entry))

    def _unlist(self, mailbox_id: str) -> Mailbox | None:
        self._rosters.clear()
        mailbox = self.mailboxes.pop(mailbox_id, None)
        if mailbox and mailbox.keeps_name:
            named = self._by_name[mailbox.name.lower()]
            del named[mailbox_id]
            if not named:
                del self._by_name[mailbox.name.lower()]
        return mailbox

    def kept_days(self, topic: str) -> int | None:
        mailbox = self.mailboxes.get(topic.removeprefix("mailbox:"))
        if mailbox and not self.is_gone(mailbox):
            return None
        return max([KEEP_ABANDONED_DAYS, *(keeper(mailbox) for keeper in self.keepers if mailbox)])

    def forget(self, topic: str) -> None:
        mailbox = topic.removeprefix("mailbox:")
        self.db.execute("DELETE FROM mailboxes WHERE id = ?", (mailbox,))
        self._unlist(mailbox)
        self.stamps.pop(mailbox, None)
        gone = self.db.execute(
            "DELETE FROM agent_ids WHERE mailbox = ? RETURNING agent_id", (mailbox,)
        )
        for (agent_id,) in gone.fetchall():
            harness, _, _, session_id = agent_id.split(":")
            session = (host_of(mailbox), harness, session_id)
            by_host = self._by_agent_id.get(agent_id, {})
            if by_host.get(host_of(mailbox), ("", ""))[1] == mailbox:
                del by_host[host_of(mailbox)]
                if not by_host:
                    del self._by_agent_id[agent_id]
            if self._by_session.get(session, ("", ""))[1] == mailbox:
                del self._by_session[session]
