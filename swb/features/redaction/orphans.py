"""Logs a redaction again if only its blanks are left.

Damage or a restore can take a redaction before it has spread. Some hosts would then keep the text
that others have erased, and see a task as open that others see as cancelled.
"""

from swb.features.claims import WorkAttached
from swb.features.mail import Sent
from swb.features.redaction.eraser import Eraser, Redacted
from swb.features.sessions import NOTICES
from swb.features.tasks import events as task_events
from swb.node import Feature, Node, Origin, folds
from swb.protocol.ids import agent_id

# A blank reaches a host before its redaction, which is later in the log.
PATIENCE_MS = 5000


class Orphans(Feature):
    schema = ("CREATE TABLE blank_topics (topic TEXT PRIMARY KEY) WITHOUT ROWID",)

    def setup(self, node: Node) -> None:
        self._eraser = node.feature(Eraser)

    def reload(self) -> None:
        self._unchecked = {topic for (topic,) in self.db.execute("SELECT topic FROM blank_topics")}
        self._since_ms: dict[str, float] = {}

    async def tick(self) -> None:
        now_ms, is_redacted = self.node.awake_ms(), self._eraser.is_redacted
        self._unchecked = {topic for topic in self._unchecked if not is_redacted(topic)}
        self._since_ms = {topic: self._since_ms.get(topic, now_ms) for topic in self._unchecked}
        due = sorted(topic for topic, ms in self._since_ms.items() if now_ms - ms > PATIENCE_MS)
        if due and not self._may_hear_more():
            by = agent_id(NOTICES, self.node.name, 0, "agentd")
            await self.node.write(
                lambda: [self.node.emit(Redacted(t, by)) for t in due if not is_redacted(t)]
            )

    def _may_hear_more(self) -> bool:
        node = self.node
        offered = (head for link in node.links.values() for head in link.heads.items())
        return bool(node.log.missing) or any(
            node.members.counts(*head) and not node.log.holds(*head) for head in offered
        )

    @folds
    def _text_logged(self, event: Sent | task_events.Opened, origin: Origin) -> None:
        if event.redacted and not event.quotes:
            self._note_blank(event.topic)

    @folds
    def _work_logged(self, event: WorkAttached, origin: Origin) -> None:
        if event.code is None:
            self._note_blank(event.topic)

    def _note_blank(self, topic: str) -> None:
        self.db.execute("INSERT OR IGNORE INTO blank_topics VALUES (?)", (topic,))
        self._unchecked.add(topic)

    def forget(self, topic: str) -> None:
        self.db.execute("DELETE FROM blank_topics WHERE topic = ?", (topic,))
        self._unchecked.discard(topic)
