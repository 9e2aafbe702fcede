"""Tables are a fold of the log. A projection is one set of tables with the code that folds it.

A fold must give the same tables whatever order events come in: an ack may come before its
message, and a restored host's old events may come after its new ones. Where two events disagree,
compare their stamps. Columns that may differ between hosts are named `local_*`, and so are
tables that each host fills only with its own share.
"""

import inspect
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, Union, get_args, get_type_hints

from msgspec import DecodeError, Struct, json

from swb.log.database import LOG_TABLES
from swb.protocol.depth import flattened
from swb.protocol.ids import host_of

# Every fold uses code and types from these packages, so a change to them forces a refold too.
_SHARED_BY_FOLDS = [Path(__file__).parents[1] / name for name in ("protocol", "log", "repos")]


class Event(Struct, tag_field="kind", omit_defaults=True, gc=False):
    """Subclasses set a tag such as "mail.sent", and their topics start with "mail:"."""

    # The fields that go into the audit log, such as "claim.holder". Never text that people wrote.
    audited: ClassVar[Sequence[str]] = ()

    @property
    def topic(self) -> str:
        """What the event is about. The events of a topic are pruned together."""
        raise NotImplementedError

    @classmethod
    def kind(cls) -> str:
        return str(cls.__struct_config__.tag)

    @property
    def quotes(self) -> Sequence[str]:
        """Other topics whose text it repeats. Redacting one of those redacts this event too."""
        return ()

    def without_text(self) -> Self | None:
        """What stands in its place once it is redacted. None for a kind that can't be.

        It is folded after the event itself, with the same origin, and must then replace it.
        """
        return None

    def gist(self) -> str:
        """What `swb watch` says of it. Empty for bookkeeping that nobody wants to watch."""
        return self.topic


class Origin(Struct, gc=False):
    """Where an event stands in the log."""

    stream: str
    seq: int
    clock: int
    wall_ms: int  # By its author's clock, which may be wrong.
    local_id: int  # Its place in this host's order of arrival.
    local_elapsed_ms: int  # When it arrived, on the scale of `Log.elapsed_ms`.
    local_written_ms: int  # When its author wrote it, on the scale of `Log.calendar_ms`.

    @property
    def host(self) -> str:
        return host_of(self.stream)

    @property
    def stamp(self) -> str:
        """Unique, and sorts the same everywhere: after everything that its author had seen."""
        return f"{self.clock:014x}-{self.stream}"


Method = TypeVar("Method", bound=Callable[..., Any])


def folds(method: Method) -> Method:
    """Mark `method(self, event: SomeEvent, origin: Origin)` as the fold of a kind, or a union."""
    hint = get_type_hints(method)["event"]
    method.__dict__["folds"] = get_args(hint) or (hint,)
    return method


@cache
def _marks(owner: type, mark: str) -> list[tuple[str, Any]]:
    members = {name: member for base in owner.__mro__[::-1] for name, member in vars(base).items()}
    return [
        (name, vars(member)[mark])
        for name, member in members.items()
        if callable(member) and mark in getattr(member, "__dict__", ())
    ]


def marked(owner: object, mark: str) -> Iterator[tuple[Any, Any]]:
    """Each method of a class or instance that a decorator has marked, with the mark's value."""
    for name, value in _marks(owner if isinstance(owner, type) else type(owner), mark):
        yield getattr(owner, name), value


def folds_in(owner: object) -> list[tuple[Any, type[Event]]]:
    """Each fold of a class or instance, with a kind that it folds."""
    return [(method, kind) for method, kinds in marked(owner, "folds") for kind in kinds]


class Projection:
    # Statements that create the tables. They are rebuilt when these or the package's code change.
    schema: ClassVar[Sequence[str]] = ()

    def reload(self) -> None:
        """Rebuild what is kept in memory: at start, and after a rollback."""

    def settle(self) -> None:
        """Log whatever this host must do about the new events. Runs last in every transaction."""

    def kept_days(self, topic: str) -> int | None:
        """How long to keep a topic after its last event: 7 days or more, or None while it's open.

        Other hosts adopt this host's pruning. So give a number only if nothing can reopen the
        topic, or if any later event would make sense without the pruned ones.
        """
        return None

    def forget(self, topic: str) -> None:
        """Delete what a topic's events put in the tables and in memory."""

    def pruned(self, topic: str) -> None:
        """Called for every pruned topic. `forget` is called only for those that this folds."""

    def blanked(self, topics: Sequence[str]) -> None:
        """Events of these topics have lost their text. Erase any copy that the fold has left."""


class Projections:
    """Sends each event to the projections that fold its kind."""

    def __init__(self, projections: Sequence[Projection]) -> None:
        self.all = projections
        self._folds: dict[type[Event], list[Callable[[Any, Origin], None]]] = {}
        self._by_prefix: dict[str, list[Projection]] = {}
        for projection in projections:
            for method, kind in folds_in(projection):
                self._folds.setdefault(kind, []).append(method)
                interested = self._by_prefix.setdefault(kind.kind().partition(".")[0], [])
                if projection not in interested:
                    interested.append(projection)
        self.settlers = [p.settle for p in projections if type(p).settle is not Projection.settle]
        self._decode = decoder_of(tuple(self._folds))

    def decode(self, body: bytes) -> Event | None:
        """None for an event that this version can't read. It is stored and relayed all the same."""
        event: Event | None = self._decode(body)
        return event

    def fold(self, event: Event, origin: Origin) -> None:
        for method in self._folds[type(event)]:
            method(event, origin)

    def folds_of(self, event: Event) -> Sequence[Callable[[Any, Origin], None]]:
        return self._folds[type(event)]

    def kept_days(self, topic: str) -> int | None:
        owner = self._by_prefix[topic.partition(":")[0]][0]  # The first to fold such events.
        return owner.kept_days(topic)

    def forgetters(self, topic: str) -> list[Callable[[str], None]]:
        folding = self._by_prefix[topic.partition(":")[0]]
        return [*(each.forget for each in folding), *(each.pruned for each in self.all)]

    def reload(self) -> None:
        for projection in self.all:
            projection.reload()

    def fingerprint(self) -> str:
        """Changes when a table does, or the code that folds it."""
        folders = {_package_of(type(projection)) for projection in self.all if projection.schema}
        schemas = [[projection.schema for projection in self.all], [k.kind() for k in self._folds]]
        code = [_digest(folder) for folder in sorted({*folders, *_SHARED_BY_FOLDS})]
        return sha256(json.encode([schemas, sorted(code)])).hexdigest()

    def recreate_tables(self, db: sqlite3.Connection) -> None:
        for kind, name in folded_tables(db):
            db.execute(f'DROP {kind} IF EXISTS "{name}"')
        for projection in self.all:
            for statement in projection.schema:
                db.execute(statement)


def _package_of(kind: type) -> Path:
    return Path(inspect.getfile(kind)).parent


@cache
def _digest(folder: Path) -> str:
    return sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


@cache
def decoder_of(kinds: tuple[type[Struct], ...]) -> Callable[[bytes], Any]:
    """Decodes JSON as one of some tagged structs, or as None if it is none of them."""
    decode = json.Decoder(Union[(*kinds, None)]).decode

    def decode_known(body: bytes) -> Any:
        try:
            return decode(flattened(body))
        except (DecodeError, UnicodeDecodeError, RecursionError):
            return None

    return decode_known


def folded_tables(db: sqlite3.Connection) -> list[tuple[str, str]]:
    """The type and name of each, with virtual tables ahead of the tables that they own."""
    found = db.execute(
        "SELECT type, name FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY rootpage"
    )
    return [
        (kind, name)
        for kind, name in found.fetchall()
        if name not in LOG_TABLES and not name.startswith(("_", "sqlite_"))
    ]
