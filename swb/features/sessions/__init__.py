"""Sessions, and the mailboxes that outlive them."""

from swb.features.sessions import projects, shapes
from swb.features.sessions.directory import NOTICES, OPERATOR, Directory, Mailbox
from swb.features.sessions.feature import Sessions
from swb.features.sessions.liveness import Liveness
from swb.features.sessions.shapes import Me

FEATURES = (Directory, Liveness, Sessions)

__all__ = [
    "FEATURES", "NOTICES", "OPERATOR", "Directory", "Liveness", "Mailbox", "Me", "Sessions",
    "projects", "shapes",
]  # fmt: skip
