"""The attachments of mail and posts. Each recipient's host fetches them at once."""

from collections.abc import Iterable

from swb.features.attachments import Attachments, Source
from swb.features.mail.inboxes import Inboxes, Sent
from swb.features.sessions import Viewer
from swb.node import Feature, Node, Origin, folds
from swb.protocol.attachments import File
from swb.protocol.envelope import Envelope
from swb.protocol.ids import host_of


class MailFiles(Feature, Source):
    def setup(self, node: Node) -> None:
        self._inboxes = node.feature(Inboxes)
        self._attachments = node.feature(Attachments)
        self._attachments.add_source("mail", self)

    def of(self, messages: Iterable[Envelope]) -> dict[str, list[File]]:
        """By message id, for those that have any."""
        found = {
            message.msg_id: self._attachments.files(sent.topic)
            for message in messages
            if message.artifacts
            for _, sent in self._inboxes.find(message.msg_id)
            if sent.envelope.artifacts == message.artifacts
        }
        return {msg_id: files for msg_id, files in found.items() if files}

    def find(self, typed: str, viewer: Viewer) -> str | None:
        return next(filter(viewer.sees, self.topics(typed.upper())), None)

    def topics(self, item_id: str) -> list[str]:
        return [sent.topic for _, sent in self._inboxes.find(item_id)]

    def artifacts(self, topic: str) -> list[str]:
        sent = self._inboxes.by_topic(topic)
        return (sent and sent.envelope.artifacts) or []

    @folds
    def _sent(self, event: Sent, origin: Origin) -> None:
        if (event.envelope.artifacts or event.redacted) and host_of(event.sender) == origin.host:
            # A post that nobody is there for may be read later, from any host.
            hosts = map(host_of, event.recipients)
            self._attachments.name(event.topic, origin, event.envelope.artifacts or (), hosts)
