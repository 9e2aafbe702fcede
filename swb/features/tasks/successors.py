"""Tasks follow a name to the session that has it now.

An assignee's host logs the change, so that a home of any version gives the task to the successor.
A creator stays as it was posted, and its successor is looked up when needed.

A session that moves takes its running tasks too. Its new host grants it each in the home's place,
since the home may be asleep, and the old host then hands the earlier attempt back.
"""

from swb.features.sessions import Directory, Mailbox, Takeover
from swb.features.tasks.board import MAY_BE_NEEDED_DAYS, Board
from swb.features.tasks.events import Amended, Granted, Reported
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
        node.feature(Takeover).on_arrival.append(self._take_over)

    def reload(self) -> None:
        self._due = {task.id: None for task in self._board.open.values() if task.spec.assignee}
        self._resumed: set[str] = set()
        self._moved_away: set[str] = set()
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
            if self._directory.moved_to(mailbox):
                self._moved_away.add(mailbox.id)

    def _take_over(self, old: Mailbox, new: Mailbox) -> None:
        for task in list(self._board.open.values()):
            if task.spec.assignee == old.id:
                self._due[task.id] = None
            if (attempt := task.running) and attempt.holder == old.id:
                holder, model = (new.id, new.agent_id), attempt.model
                self.node.emit(Granted(task.id, *holder, "", model, task.round, inherited=True))

    def _hand_back(self, holder: str) -> None:
        reason = "its holder moved to another host, and goes on with it there"
        for task in list(self._board.open.values()):
            for attempt in task.attempts:
                if attempt.holder == holder and not attempt.outcome and attempt is not task.running:
                    self.node.emit(Reported(task.id, attempt.id, holder, "returned", reason=reason))

    def settle(self) -> None:
        self._needed = None
        while self._moved_away:
            self._hand_back(self._moved_away.pop())
        due, resumed, self._due, self._resumed = self._due, self._resumed, {}, set()
        for task_id in due:
            task = self._board.open.get(task_id)
            assignee = task and self._directory.mailboxes.get(task.spec.assignee or "")
            if task and assignee and task.status in WAITING:
                self._follow(task, assignee, has_resumed=assignee.id in resumed)

    def _follow(self, task: Task, assignee: Mailbox, *, has_resumed: bool) -> None:
        spec, same_session = task.spec, self._directory.after_moves(assignee)
        if self.node.host not in (assignee.host, same_session.host):
            return
        successor = same_session if spec.by_agent_id else self._directory.last_successor(assignee)
        moves = successor.id != assignee.id
        if moves:
            follows = task.amended_stamp.partition("+")[0]
            kept = (spec.priority, spec.documents, spec.by_agent_id)
            self.node.emit(Amended(task.id, successor.id, *kept, follows=follows))
        if task.status == "assigned" and (moves or has_resumed):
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
