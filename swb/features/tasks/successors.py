"""Tasks follow a name to the session that has it now.

An assignee's host logs the change, so that a home of any version gives the task to the successor.
A creator stays as it was posted, and its successor is looked up when needed.
"""

from swb.features.sessions import Directory, Mailbox
from swb.features.tasks.board import MAY_BE_NEEDED_DAYS, Board
from swb.features.tasks.events import Amended
from swb.features.tasks.model import WAITING, Task
from swb.features.tasks.notices import Notices
from swb.node import Feature, Node, Origin, folds


class TaskSuccession(Feature):
    def setup(self, node: Node) -> None:
        self._board = node.feature(Board)
        self._directory = node.feature(Directory)
        self._notices = node.feature(Notices)
        self._board.on_change.append(self._task_changed)
        self._directory.on_change.append(self._session_changed)
        self._directory.keepers.append(self._kept_days)

    def reload(self) -> None:
        self._due = {task.id: None for task in self._board.open.values() if task.spec.assignee}
        self._resumed: set[str] = set()
        self._needed: set[str] | None = None

    def _task_changed(self, task: Task, _before: str, _before_round: int) -> None:
        if task.spec.assignee:
            self._due[task.id] = None

    @folds
    def _amended(self, event: Amended, origin: Origin) -> None:
        self._due[event.task] = None

    def _session_changed(self, before: Mailbox | None, mailbox: Mailbox) -> None:
        has_resumed = bool(before and before.ended and not mailbox.ended)
        if mailbox.host == self.node.host and (has_resumed or mailbox.successor):
            self._due |= {t.id: None for t in self._board.open.values() if t.spec.assignee}
            if has_resumed:
                self._resumed.add(mailbox.id)

    def settle(self) -> None:
        self._needed = None
        due, resumed, self._due, self._resumed = self._due, self._resumed, {}, set()
        for task_id in due:
            task = self._board.open.get(task_id)
            assignee = task and self._directory.mailboxes.get(task.spec.assignee or "")
            if task and assignee and task.status in WAITING and assignee.host == self.node.host:
                successor, spec = self._directory.last_successor(assignee), task.spec
                moves = successor.id != assignee.id and not spec.by_agent_id
                if moves:
                    follows = task.amended_stamp.partition("+")[0]
                    self.node.emit(
                        Amended(
                            task.id, successor.id, spec.priority, spec.documents, follows=follows
                        )
                    )
                if task.status == "assigned" and (moves or assignee.id in resumed):
                    self._notices.tell_assignee(task)

    def _kept_days(self, mailbox: Mailbox) -> int:
        """An ended session is kept while it leads from an open task's creator to a successor."""
        if self._needed is None:
            self._needed = set()
            for creator in {task.spec.creator for task in self._board.open.values()}:
                link = self._directory.mailboxes.get(creator)
                while link and link.id not in self._needed:
                    self._needed.add(link.id)
                    link = self._directory.mailboxes.get(link.successor or "")
        return MAY_BE_NEEDED_DAYS if mailbox.id in self._needed else 0
