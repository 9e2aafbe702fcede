"""Taking text back: it leaves every host's files, and a marker stays."""

from swb.features.redaction import shapes
from swb.features.redaction.eraser import Eraser, Redacted
from swb.features.redaction.feature import Redaction
from swb.features.redaction.orphans import Orphans

FEATURES = (Eraser, Orphans, Redaction)

__all__ = ["FEATURES", "Eraser", "Redacted", "shapes"]
