"""Work that finds a session by its tags. One host, the task's home, gives each task out."""

from swb.features.tasks.board import Board
from swb.features.tasks.copies import Copies
from swb.features.tasks.duties import Duties
from swb.features.tasks.feature import Tasks
from swb.features.tasks.grants import Grants
from swb.features.tasks.notices import Notices
from swb.features.tasks.rollcall import RollCall
from swb.features.tasks.views import Views
from swb.node.feature import Feature

FEATURES: list[type[Feature]] = [RollCall, Board, Grants, Duties, Copies, Notices, Tasks]

__all__ = ["FEATURES", "Board", "Tasks", "Views"]
