"""Messages between sessions: at least once, in order per sender, and removed only by an ack."""

from swb.features.mail.arrivals import Arrivals
from swb.features.mail.feature import Audience, Mail
from swb.features.mail.inboxes import Inboxes, Letter, Sent
from swb.features.mail.unread import Unread

__all__ = ["Arrivals", "Audience", "Inboxes", "Letter", "Mail", "Sent", "Unread"]
