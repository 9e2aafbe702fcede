"""What each host has seen of its clones, which tells them all which addresses belong together."""

from collections.abc import Callable

from msgspec import json

from swb.node import Event, Feature, Node, Origin, folds, keep_highest
from swb.repos.clones import Clone
from swb.repos.relatives import Relatives


class CloneSeen(Event, tag="repo.seen"):
    """The highest stamp wins. It is never pruned, since the documents that it leads to aren't."""

    audited = ("clone.repo",)
    clone: Clone

    @property
    def topic(self) -> str:
        return f"repo:{self.clone.folder}"

    def gist(self) -> str:
        return ""


class Repositories(Feature):
    schema = (
        """CREATE TABLE clones (
            host TEXT, folder TEXT, stamp TEXT NOT NULL, clone BLOB NOT NULL,
            PRIMARY KEY (host, folder)
        ) WITHOUT ROWID""",
    )

    def setup(self, node: Node) -> None:
        self.relatives = Relatives()
        # Called from the fold when addresses have been linked or parted.
        self.on_change: list[Callable[[], None]] = []

    def reload(self) -> None:
        rows = self.db.execute("SELECT host, clone FROM clones")
        self.relatives.load((host, json.decode(clone, type=Clone)) for host, clone in rows)

    def own_clone(self, folder: str) -> Clone | None:
        """Any thread may call it."""
        return self.relatives.clones.get((self.node.host, folder))

    @folds
    def _seen(self, event: CloneSeen, origin: Origin) -> None:
        clone = event.clone
        row = {"host": origin.host, "folder": clone.folder, "clone": json.encode(clone)}
        is_newest = keep_highest(self.db, "clones", by="stamp", stamp=origin.stamp, **row)
        if is_newest and self.relatives.note(origin.host, clone):
            for listener in self.on_change:
                listener()
