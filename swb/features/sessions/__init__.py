"""Sessions, and the mailboxes that outlive them."""

from swb.features.sessions.directory import Directory, Mailbox
from swb.features.sessions.feature import Sessions
from swb.features.sessions.shapes import Me

__all__ = ["Directory", "Mailbox", "Me", "Sessions"]
