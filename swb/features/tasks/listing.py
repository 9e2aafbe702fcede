"""One page of `tasks`: the newest that match, or those that changed after a cursor."""

from swb.features.sessions import Directory
from swb.features.tasks.answers import TaskList
from swb.features.tasks.board import Board, decode_task
from swb.features.tasks.model import OPEN, Task
from swb.features.tasks.rows import TaskRow
from swb.features.tasks.shapes import ListTasks
from swb.features.tasks.views import Views
from swb.node.node import Node
from swb.protocol.limits import MIB

# A page ends early once its results add up to this.
PAGE_CHARS = 16 * MIB


class Listing:
    def __init__(self, node: Node, request: ListTasks) -> None:
        self._node, self._request = node, request
        self._board = node.feature(Board)
        self._following = request.after is not None

    async def read(self) -> TaskList:
        request, conditions = self._request, self._conditions()
        order = "local_changed_id, local_id" if self._following else "local_id DESC"
        query = f"SELECT local_id FROM tasks WHERE {' AND '.join(conditions)} ORDER BY {order}"
        query += "" if self._following else f" LIMIT {request.limit + 1}"
        values = [value for group in conditions.values() for value in group]
        found = await self._node.wait_for(
            ["tasks"],
            lambda: self._node.log.db.execute(query, values).fetchall(),
            request.wait_seconds,
        )
        page = self._page([local_id for (local_id,) in found])
        if not self._following:
            page.tasks.reverse()
        return page

    def _page(self, local_ids: list[int]) -> TaskList:
        log, views = self._node.log, Views(self._node)
        page, last, chars = TaskList([], None, log.newest_id()), None, 0
        for count, local_id in enumerate(local_ids):
            row = log.db.execute("SELECT local_task FROM tasks WHERE local_id = ?", (local_id,))
            task = decode_task(row.fetchone()[0])
            if last and (count >= self._request.limit or chars > PAGE_CHARS):
                if not self._following:
                    page.next_cursor = last.local_id
                    break
                # One event may change many tasks, and a cursor can't point between them.
                if task.local_changed_id != last.local_changed_id:
                    page.next_after = last.local_changed_id
                    break
            if task.deleted:
                page.deleted.append(task.id)
            else:
                page.tasks.append(self._row(views, task))
                chars += len(page.tasks[-1].result or "")
            last = task
        return page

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
            found["creator = ?"] = (directory.recipient(request.created_by).id,)
        if request.cursor:
            found["local_id < ?"] = (request.cursor,)
        return found
