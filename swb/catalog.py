"""Every feature, each after those that it builds on."""

from swb.features import claims, documents, overview, rooms, search, tasks, teams
from swb.features.hosts import Hosts
from swb.features.mail import Arrivals, Inboxes, Mail, MailExpiry
from swb.features.sessions import Directory, Sessions
from swb.features.sessions.liveness import Liveness
from swb.harnesses import feature as harnesses
from swb.node.feature import Feature
from swb.node.operations import operations_of

# These touch nothing outside the log, so the simulator runs them too.
REPLICATED: list[type[Feature]] = [
    *(Hosts, Directory, Liveness, Sessions, Arrivals, Inboxes, MailExpiry, Mail),
    *claims.FEATURES,
    *rooms.FEATURES,
    *documents.FEATURES,
    *tasks.FEATURES,
]
FEATURES = [*REPLICATED, *search.FEATURES, *teams.FEATURES, *harnesses.FEATURES, *overview.FEATURES]
OPERATIONS = operations_of(FEATURES)
