"""A feature owns some events, the tables folded from them, and the operations on them."""

import sqlite3
from typing import TYPE_CHECKING, get_type_hints

from msgspec import Struct

from swb.log.projection import Method, Projection

if TYPE_CHECKING:
    from swb.node.node import Node


class Signal(Struct, tag_field="kind"):
    """An unlogged message to another host. It may be lost, so senders must retry or time out."""


def on_signal(method: Method) -> Method:
    """Mark `method(self, signal: SomeSignal, host: str)` as the receiver of `SomeSignal`."""
    method.__dict__["on_signal"] = get_type_hints(method)["signal"]
    return method


class Feature(Projection):
    """Reach an earlier feature with `node.feature(Sessions)`, and offer later ones callbacks."""

    def __init__(self, node: "Node") -> None:
        self.node = node

    @property
    def db(self) -> sqlite3.Connection:
        """Inside a write, it sees that write. Outside, it sees only what is committed."""
        return self.node.log.db

    async def start(self) -> None:
        """Runs once, before the host serves anyone."""

    async def tick(self) -> None:
        """Runs about once a second. It must be cheap, and write only when there is news."""
