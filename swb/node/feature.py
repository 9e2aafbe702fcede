"""A feature owns some events, the tables folded from them, and the operations on them."""

import sqlite3
from typing import TYPE_CHECKING

from swb.log.projection import Projection

if TYPE_CHECKING:
    from swb.node.node import Node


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
