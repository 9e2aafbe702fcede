"""The versions of each document that a session last read or wrote.

Models can't be relied on to pass `base`, and without this a stale edit would pass for a fresh one.
It is stored on the session's own host, so that it outlasts agentd.
"""

from swb.node import Node
from swb.protocol.errors import DaemonFailed, StorageFull

ByTopic = dict[str, list[str]]


class Reads:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._unstored: dict[str, ByTopic] = {}  # By mailbox.

    def of(self, mailbox: str) -> ByTopic:
        return self._stored(mailbox) | self._unstored.get(mailbox, {})

    def note(self, mailbox: str, topic: str, versions: list[str]) -> None:
        """Inside a write."""
        self._node.log.set_local(_key(mailbox), self.of(mailbox) | {topic: versions})
        self._unstored.pop(mailbox, None)

    async def note_read(self, mailbox: str, topic: str, versions: list[str]) -> None:
        if self.of(mailbox).get(topic) != versions:
            try:
                await self._node.write(lambda: self.note(mailbox, topic, versions))
            except (StorageFull, DaemonFailed):  # Reading must work while writing doesn't.
                self._unstored.setdefault(mailbox, {})[topic] = versions

    def forget(self, mailbox: str) -> None:
        self._node.log.set_local(_key(mailbox), None)

    def _stored(self, mailbox: str) -> ByTopic:
        return self._node.log.local(_key(mailbox), ByTopic) or {}


def _key(mailbox: str) -> str:
    return f"doc_reads:{mailbox}"
