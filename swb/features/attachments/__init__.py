"""Files that go with mail, posts, tasks and results. Each is a blob, named among `artifacts`."""

from swb.features.attachments import shapes
from swb.features.attachments.feature import Attachments, refuse_paths
from swb.features.attachments.folder import AttachmentFolder, Source
from swb.features.attachments.intake import Intake
from swb.features.attachments.opening import Bounds, open_file
from swb.features.attachments.shapes import Attach, is_about_files
from swb.node import Feature

FEATURES: list[type[Feature]] = [AttachmentFolder, Attachments]

__all__ = [
    "FEATURES", "Attach", "Attachments", "Bounds", "Intake", "Source", "is_about_files",
    "open_file", "refuse_paths", "shapes",
]  # fmt: skip
