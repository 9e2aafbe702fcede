"""Every feature, each after those that it builds on."""

from swb.features import (
    claims,
    documents,
    hosts,
    mail,
    overview,
    rooms,
    search,
    sessions,
    tasks,
    teams,
)
from swb.harnesses.shared import feature as harnesses
from swb.log.projection import Event, marked
from swb.mesh.members import Members
from swb.node.feature import Feature
from swb.node.operations import operations_of

# These touch nothing outside the log, so the simulator runs them too.
REPLICATED: list[type[Feature]] = [
    *hosts.FEATURES,
    *sessions.FEATURES,
    *mail.FEATURES,
    *claims.FEATURES,
    *rooms.FEATURES,
    *documents.FEATURES,
    *tasks.FEATURES,
]
FEATURES = [*REPLICATED, *search.FEATURES, *teams.FEATURES, *harnesses.FEATURES, *overview.FEATURES]

OPERATIONS = operations_of(FEATURES)
EVENTS: dict[str, type[Event]] = {
    kind.kind(): kind for each in (Members, *FEATURES) for _, kind in marked(each, "folds")
}
