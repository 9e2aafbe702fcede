"""Files that go with mail, posts, tasks and results."""

from swb.features.attachments.naming import AttachmentNames
from swb.node import Feature

FEATURES: list[type[Feature]] = [AttachmentNames]

__all__ = ["FEATURES"]
