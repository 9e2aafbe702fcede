"""Keeps a pruned result for the open task that needs it.

A host prunes no result that it knows to be needed. But a host that is cut off can post a task on
top of a result that the others then prune. Whoever still has the result logs a copy, as part of the
new task: when asked by a host that lacks it, or before adopting the others' pruning.
"""

from functools import partial
from typing import Annotated

from msgspec import Meta

from swb.features.tasks.board import Board
from swb.features.tasks.events import DependencySnapshot
from swb.features.tasks.model import OPEN, Task
from swb.node import Feature, Node, PeerReply, PeerRequest, on_request

# Long enough for a dependency that is merely late to arrive by itself.
ASK_EVERY_TICKS = 5
MOST_ASKED = 8


class Lacking(PeerRequest[PeerReply], tag="task.lacking"):
    """Whoever has one of these dependencies answers by logging a snapshot of it."""

    since = 1
    needs: Annotated[list[tuple[str, str]], Meta(max_length=MOST_ASKED)]  # Task and dependency.


class DependencySnapshots(Feature):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._board = node.feature(Board)
        self._board.on_forget.append(self._rescue)

    def reload(self) -> None:
        self._rescued: list[DependencySnapshot] = []

    def settle(self) -> None:
        while self._rescued:
            snapshot = self._rescued.pop()
            if self._is_missing(snapshot.task, snapshot.dependency):
                self.node.emit(snapshot)

    async def tick(self) -> None:
        lacking = self._board.lacking
        due: list[tuple[str, str]] = []
        for need, ticks in list(lacking.items()):
            del lacking[need]
            if not self._is_missing(*need):
                continue
            if ticks + 1 >= ASK_EVERY_TICKS and len(due) < MOST_ASKED:
                due.append(need)
            else:
                lacking[need] = ticks + 1
        lacking.update(dict.fromkeys(due, 0))
        for member in self.node.members.others() if due else ():
            self.node.requests.tell(member.id, Lacking(due))

    @on_request
    async def _lacking(self, request: Lacking, host: str) -> None:
        for need in request.needs:
            if self._board.known(need[1]):
                self.node.write_soon(partial(self._supply, *need))

    def _supply(self, task_id: str, dependency_id: str) -> None:
        if copy := self._copy(task_id, dependency_id):
            self.node.emit(copy)

    def _rescue(self, forgotten: Task) -> None:
        dependants = self._board.queues.dependants.get(forgotten.id, ())
        needs = [(each, forgotten.id) for each in dependants]
        # A retried task survives its own pruning, and may be forgotten before its dependencies.
        if forgotten.round:
            needs += [(forgotten.id, each) for each in forgotten.spec.depends_on]
        self._rescued += filter(None, [self._copy(*need) for need in needs])

    def _is_needed(self, task_id: str, dependency_id: str) -> bool:
        task = self._board.open.get(task_id)
        return task is not None and not task.copy_of(dependency_id)

    def _is_missing(self, task_id: str, dependency_id: str) -> bool:
        return self._is_needed(task_id, dependency_id) and not self._board.known(dependency_id)

    def _copy(self, task_id: str, dependency_id: str) -> DependencySnapshot | None:
        source = self._board.get(dependency_id)
        has_ended = source and source.status != "unknown" and source.status not in OPEN
        if source and has_ended and self._is_needed(task_id, dependency_id):
            return self._board.snapshot(source, needed_by=task_id)
        return None
