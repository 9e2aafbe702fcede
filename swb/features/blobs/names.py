"""Which events name which blobs, and which hosts hold them. This is all a fold of the log.

The blobs of one event are its *bundle*. A host says that it holds a bundle, and never a hash. So
what it said ends with the event, and nothing of a redacted blob stays in the log.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

from swb.features.blobs.disk import Blob, Sha256
from swb.node import Event, Feature, Node, Origin, folds, keep_highest
from swb.protocol.ids import host_of
from swb.protocol.limits import KEEP_FINISHED_DAYS

PREFIX = "blob:"
_NOT_ERASED = "blob_names LEFT JOIN blob_erasures e USING (topic, sha256) WHERE e.topic IS NULL"


class BlobEvent(Event):
    of: Annotated[str, Meta(max_length=500)]  # The topic that names the blobs.

    @property
    def topic(self) -> str:
        return PREFIX + self.of


class BundleHeld(BlobEvent, tag="blob.held"):
    """The host that names a bundle is taken to hold it, until it says otherwise."""

    bundle: Annotated[str, Meta(max_length=100)]  # The stamp of the event that names it.
    is_held: bool

    def gist(self) -> str:
        return ""


class BlobErased(BlobEvent, tag="blob.erased"):
    """The topic stays, without this one of its blobs."""

    audited = ("of", "by")
    sha256: Sha256
    by: str  # An agent id.


class Bundle(NamedTuple):
    topic: str
    stamp: str
    author: str
    blobs: list[Blob]
    needed_by: list[str]
    holders: list[str]  # Without other hosts that were removed.


class BlobNames(Feature):
    schema = (
        """CREATE TABLE blob_names (
            topic TEXT, bundle TEXT, sha256 TEXT, size INTEGER, needed_by TEXT NOT NULL,
            PRIMARY KEY (topic, bundle, sha256, size)
        ) WITHOUT ROWID""",
        "CREATE INDEX blob_names_by_hash ON blob_names (sha256)",
        """CREATE TABLE blob_holders (
            topic TEXT, bundle TEXT, host TEXT, is_held INTEGER NOT NULL, stamp TEXT NOT NULL,
            PRIMARY KEY (topic, bundle, host)
        ) WITHOUT ROWID""",
        """CREATE TABLE blob_erasures (
            topic TEXT, sha256 TEXT, PRIMARY KEY (topic, sha256)
        ) WITHOUT ROWID""",
    )

    def setup(self, node: Node) -> None:
        # What the open transaction has changed. `Blobs` takes these after each commit.
        self.changed_topics: dict[str, None] = {}
        self.changed_blobs: dict[Blob, None] = {}

    # Reading

    def topics(self, blob: Blob | None = None) -> list[str]:
        """Those that name a blob, or any blob."""
        if blob is None:
            return [each for (each,) in self.db.execute("SELECT DISTINCT topic FROM blob_names")]
        query = f"SELECT DISTINCT topic FROM {_NOT_ERASED} AND sha256 = ? AND size = ?"
        return [each for (each,) in self.db.execute(query, (blob.sha256, blob.size))]

    def is_erased(self, topic: str, blob: Blob) -> bool:
        query = "SELECT 1 FROM blob_erasures WHERE topic = ? AND sha256 = ?"
        return bool(self.db.execute(query, (topic, blob.sha256)).fetchone())

    def bundles(self, topic: str) -> list[Bundle]:
        found: dict[str, Bundle] = {}
        query = f"SELECT bundle, sha256, size, needed_by FROM {_NOT_ERASED} AND topic = ?"
        for stamp, sha256, size, needed_by in self.db.execute(query, (topic,)).fetchall():
            if stamp not in found:
                author = host_of(stamp.partition("-")[2])
                holders = self._holders(topic, stamp, author)
                found[stamp] = Bundle(topic, stamp, author, [], needed_by.split(), holders)
            found[stamp].blobs.append(Blob(sha256, size))
        return list(found.values())

    def bundle(self, topic: str, stamp: str) -> Bundle | None:
        return next((each for each in self.bundles(topic) if each.stamp == stamp), None)

    def holders(self, blob: Blob) -> list[str]:
        """The other members that say they hold it."""
        bundles = [each for topic in self.topics(blob) for each in self.bundles(topic)]
        hosts = (host for each in bundles if blob in each.blobs for host in each.holders)
        return [host for host in dict.fromkeys(hosts) if host != self.node.host]

    def _holders(self, topic: str, bundle: str, author: str) -> list[str]:
        query = "SELECT host, is_held FROM blob_holders WHERE topic = ? AND bundle = ?"
        said = {author: True} | dict(self.db.execute(query, (topic, bundle)))
        me, is_member = self.node.host, self.node.members.is_member
        return [host for host, holds in said.items() if holds and (host == me or is_member(host))]

    # The fold

    def name(
        self, topic: str, origin: Origin, blobs: Sequence[Blob], needed_by: Iterable[str]
    ) -> None:
        self._unname("topic = ? AND bundle = ?", topic, origin.stamp)
        hosts = " ".join(sorted(set(needed_by)))
        for blob in blobs:
            row = (topic, origin.stamp, blob.sha256, blob.size, hosts)
            self.db.execute("INSERT OR IGNORE INTO blob_names VALUES (?, ?, ?, ?, ?)", row)
            self.changed_topics[topic] = self.changed_blobs[blob] = None

    def _unname(self, where: str, topic: str, *values: str) -> None:
        if self._note_changed(where, topic, *values):
            self.db.execute(f"DELETE FROM blob_names WHERE {where}", (topic, *values))

    def _note_changed(self, where: str, topic: str, *values: str) -> bool:
        query = f"SELECT sha256, size FROM blob_names WHERE {where}"
        rows = self.db.execute(query, (topic, *values)).fetchall()
        for row in rows:
            self.changed_topics[topic] = self.changed_blobs[Blob(*row)] = None
        return bool(rows)

    @folds
    def _held(self, event: BundleHeld, origin: Origin) -> None:
        row = {"topic": event.of, "bundle": event.bundle, "host": origin.host}
        keep_highest(
            self.db, "blob_holders", by="stamp", is_held=event.is_held, stamp=origin.stamp, **row
        )
        self.changed_topics[event.of] = None

    @folds
    def _erased(self, event: BlobErased, origin: Origin) -> None:
        row = (event.of, event.sha256)
        self.db.execute("INSERT OR IGNORE INTO blob_erasures VALUES (?, ?)", row)
        self._note_changed("topic = ? AND sha256 = ?", *row)

    def kept_days(self, topic: str) -> int | None:
        query = "SELECT 1 FROM blob_names WHERE topic = ?"
        is_named = self.db.execute(query, (topic.removeprefix(PREFIX),)).fetchone()
        return None if is_named else KEEP_FINISHED_DAYS

    def forget(self, topic: str) -> None:
        named_by = topic.removeprefix(PREFIX)
        for table in ("blob_holders", "blob_erasures"):
            self.db.execute(f"DELETE FROM {table} WHERE topic = ?", (named_by,))
        self.changed_topics[named_by] = None

    def pruned(self, topic: str) -> None:
        self._unname("topic = ?", topic)
