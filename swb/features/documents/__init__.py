"""Pinned documents: named, versioned, and never overwritten by someone who hasn't seen them."""

from swb.features.documents import shapes
from swb.features.documents.feature import Documents, topic_of_reference
from swb.features.documents.reads import Reads
from swb.features.documents.versions import Pinned, Versions

FEATURES = (Versions, Documents)

__all__ = ["FEATURES", "Documents", "Pinned", "Reads", "Versions", "shapes", "topic_of_reference"]
