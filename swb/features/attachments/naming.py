"""Tells the blob store which events have attachments, and which hosts need them."""

from swb.features.blobs import Blob, Blobs
from swb.features.mail import Sent
from swb.node import Feature, Node, Origin, folds
from swb.protocol import attachments
from swb.protocol.attachments import Attachment
from swb.protocol.ids import host_of


def blob_of(attachment: Attachment) -> Blob:
    return Blob(attachment.sha256, attachment.size)


class AttachmentNames(Feature):
    def setup(self, node: Node) -> None:
        self._blobs = node.feature(Blobs)

    @folds
    def _sent(self, event: Sent, origin: Origin) -> None:
        if (event.envelope.artifacts or event.redacted) and host_of(event.sender) == origin.host:
            blobs = list(map(blob_of, attachments.among(event.envelope.artifacts)))
            self._blobs.name(event.topic, origin, blobs, map(host_of, event.recipients))
