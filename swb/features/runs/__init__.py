"""`swb run`: a command on another host, in a copy of the caller's working tree."""

from swb.features.runs import shapes
from swb.features.runs.call import Call, Console
from swb.features.runs.feature import Runs
from swb.features.runs.runner import Runner

FEATURES = (Runner, Runs)

__all__ = ["FEATURES", "Call", "Console", "Runs", "shapes"]
