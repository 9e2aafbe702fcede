"""One page of `tasks`: the newest that match, or those that changed after a cursor."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

from swb.features.sessions import Directory, Mailbox, Viewer, Visibility
from swb.features.tasks.board import Board
from swb.features.tasks.events import TOPIC
from swb.features.tasks.model import OPEN, Task
from swb.features.tasks.rows import TaskRow
from swb.features.tasks.shapes import ListTasks, TaskList
from swb.features.tasks.views import Views
from swb.features.tasks.visibility import TaskVisibility
from swb.node import Node
from swb.protocol.limits import MIB

# A page ends early once its results add up to this.
PAGE_CHARS = 16 * MIB


class Listing:
    def __init__(self, node: Node, request: ListTasks, me: Mailbox | None) -> None:
        self._node, self._request, self._me = node, request, me
        self._visibility = node.feature(TaskVisibility)
        self._board = node.feature(Board)
        self._following = request.after is not None

    async def read(self) -> TaskList:
        request, conditions, log = self._request, self._conditions(), self._node.log
        most = None if self._following else request.limit + 1
        page = TaskList([], None, 0)

        def matches() -> list[tuple[int, int]]:
            # First, as a commit may land between two reads. It is then seen twice, and not never.
            page.next_after = log.newest_id()
            viewer = self._node.feature(Visibility).viewer(self._me)
            return list(islice(self._seen_by(viewer, conditions), most))

        self._fill(page, await self._node.wait_for(["tasks"], matches, request.wait_seconds))
        if not self._following:
            page.tasks.reverse()
        return page

    def _seen_by(
        self, viewer: Viewer, conditions: dict[str, tuple[object, ...]]
    ) -> Iterator[tuple[int, int]]:
        if not (viewer.sees_all or self._request.task_id):
            conditions = conditions | dict([self._visibility.candidates(viewer)])
        query = (
            "SELECT local_id, local_changed_id, id, project FROM tasks "
            f"WHERE {' AND '.join(conditions)} ORDER BY {'2, 1' if self._following else '1 DESC'}"
        )
        values = [value for group in conditions.values() for value in group]
        with closing(self._node.log.db.execute(query, values)) as rows:
            for local_id, changed_id, task_id, project in rows:
                if viewer.sees_project(project) or viewer.sees(TOPIC + task_id):
                    yield local_id, changed_id

    def _fill(self, page: TaskList, matches: list[tuple[int, int]]) -> None:
        views, chars = Views(self._node), 0
        for count, (local_id, changed_id) in enumerate(matches):
            if count >= self._request.limit or chars > PAGE_CHARS:
                last_id, last_changed_id = matches[count - 1]
                if not self._following:
                    page.next_cursor = last_id
                    return
                # One event may change many tasks, and a cursor can't point between them.
                if changed_id != last_changed_id:
                    page.next_after = last_changed_id
                    return
            for task in self._board.select("local_id = ?", local_id):
                if task.deleted:
                    page.deleted.append(task.id)
                else:
                    page.tasks.append(self._row(views, task))
                    chars += len(page.tasks[-1].result or "")

    def _row(self, views: Views, task: Task) -> TaskRow:
        request = self._request
        if request.task_id or request.full:
            return views.full(task, inputs=bool(request.task_id))
        return views.row(task, request.result_chars)

    def _conditions(self) -> dict[str, tuple[object, ...]]:
        """SQL for each filter, with its values."""
        request, board, directory = self._request, self._board, self._node.feature(Directory)
        found: dict[str, tuple[object, ...]] = {"plan != ''": ()}
        if self._following:
            found["local_changed_id > ?"] = (request.after,)
        else:
            found["status != 'deleted'"] = ()
        if request.task_id:
            found["id = ?"] = (board.full_id(request.task_id),)
        if request.status:
            statuses = tuple(sorted(OPEN)) if request.status == "open" else (request.status,)
            found[f"status IN ({', '.join('?' * len(statuses))})"] = statuses
        if request.plan:
            member = board.known(plan := board.full_id(request.plan))
            found["plan = ?"] = (member.spec.plan if member else plan,)
        if request.parent:
            found["parent = ?"] = (board.full_id(request.parent),)
        if request.assigned_to:
            found["assignee = ?"] = (directory.recipient(request.assigned_to).id,)
        if request.created_by:
            creator = directory.recipient(request.created_by)
            creators = (creator.id, *directory.predecessors(creator))
            found[f"creator IN ({', '.join('?' * len(creators))})"] = creators
        if request.cursor:
            found["local_id < ?"] = (request.cursor,)
        return found
