"""Teams: named workers that a lead session starts, stops and revives, on any host that lets it.

The lead's host logs what it wants of each member. The member's host decides, acts and logs the
outcome, so an order to stop still works on a host that was asleep when it was given.
"""

from swb.features.teams import shapes
from swb.features.teams.feature import Teams
from swb.features.teams.launcher import Launcher
from swb.features.teams.profile import BaseProfile, profile_key
from swb.features.teams.roster import TeamRoster
from swb.features.teams.watch import TeamWatch

FEATURES = (TeamRoster, Launcher, TeamWatch, Teams)

__all__ = ["FEATURES", "BaseProfile", "Teams", "profile_key", "shapes"]
