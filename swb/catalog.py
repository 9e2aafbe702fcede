"""Every feature, each after those that it builds on."""

import os

from swb import settings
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
from swb.protocol.errors import InvalidArgument
from swb.protocol.text import suggestion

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
FEATURES: list[type[Feature]] = [
    *REPLICATED,
    *search.FEATURES,
    *teams.FEATURES,
    *harnesses.FEATURES,
    *overview.FEATURES,
]

OPERATIONS = operations_of(FEATURES)
EVENTS: dict[str, type[Event]] = {
    kind.kind(): kind for each in (Members, *FEATURES) for _, kind in marked(each, "folds")
}
# The tables of config.toml that belong to no feature.
_OTHER_TABLES = {"a2a", "ask", "audit", "channel", "otel"}


def load_settings(**flags: object) -> settings.Settings:
    """This process's settings. A table that nothing would read is refused, as it is a typo."""
    chosen = settings.load(os.environ, **flags)
    known = _OTHER_TABLES | {each.config_table for each in FEATURES if each.config_table}
    for name in chosen.tables.keys() - known:
        raise InvalidArgument(f"config.toml: no table `[{name}]`.{suggestion(name, known)}")
    return chosen
