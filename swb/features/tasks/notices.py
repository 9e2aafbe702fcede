"""Mail from swb about tasks. Each host tells its own sessions, so no sleeping home delays it."""

from swb.features.mail import Mail
from swb.features.sessions import Mailbox
from swb.features.tasks import plans
from swb.features.tasks.board import Board, short
from swb.features.tasks.model import IN_WORDS, OPEN, Task
from swb.features.tasks.views import Views
from swb.node import Feature, Node
from swb.protocol.text import one_line

# A session gets one notice for a whole transaction, which may have cancelled a whole graph.
MAX_LINES = 10
EXCERPT_CHARS = 300


class Notices(Feature):
    def setup(self, node: Node) -> None:
        self._board = node.feature(Board)
        self._mail = node.feature(Mail)
        self._board.on_change.append(self._task_changed)

    def reload(self) -> None:
        # Each changed task, with its status before this transaction.
        self._changed: dict[str, tuple[Task, str]] = {}
        self._lines: dict[str, list[str]] = {}  # By mailbox: the notice being put together.
        # By plan and creator: its open tasks among those that were posted as a graph.
        self._open: dict[tuple[str, str], set[str]] = {}
        for task in self._board.open.values():
            self._count(task)

    def tell_assignee(self, task: Task) -> None:
        """Inside a write: announce an assignment that left the status as it was."""
        if assignee := self._mail.directory.mailboxes.get(task.spec.assignee or ""):
            self._mail.notify(assignee, _assignment(task))

    def _task_changed(self, task: Task, before: str, _before_round: int) -> None:
        is_open = task.status in OPEN
        if is_open != (before in OPEN):
            self._count(task)
        if not is_open or task.status == "assigned":
            _, first = self._changed.get(task.id, (task, before))
            self._changed[task.id] = (task, first)

    def _count(self, task: Task) -> None:
        if task.spec.notify == "graph":
            waiting = self._open.setdefault((task.spec.plan, task.spec.creator), set())
            (waiting.add if task.status in OPEN else waiting.discard)(task.id)

    def settle(self) -> None:
        if not self._changed:
            return
        changed, self._changed = self._changed, {}
        graphs: dict[tuple[str, str], list[Task]] = {}
        for task, before in changed.values():
            if task.status == "assigned" != before and task.spec.assignee != task.spec.creator:
                self._add(task.spec.assignee, _assignment(task))
            elif task.status not in OPEN:
                self._tell_of_end(task, before)
                if task.spec.notify == "graph":
                    graphs.setdefault((task.spec.plan, task.spec.creator), []).append(task)
        for (plan, creator), ended in graphs.items():
            if not self._open.get((plan, creator)):
                self._open.pop((plan, creator), None)
                if self._local(creator) and not self._creator_knows(ended):
                    self._add(creator, self._graph_ending(plan, creator))
        self._send()

    def _creator_knows(self, ended: list[Task]) -> bool:
        causes = [task for task in ended if not (task.current_stop and task.current_stop.cause)]
        return bool(causes) and all(map(self._ended_by_creator, causes))

    def _tell_of_end(self, task: Task, before: str) -> None:
        spec, stop = task.spec, task.current_stop
        if before == "in_progress" and (stop or task.deleted):
            attempt = task.latest
            if attempt and not attempt.outcome and not (stop and stop.by == attempt.holder):
                why = stop.reason if stop and stop.by else task.status
                self._add(attempt.holder, f"Stop work on {_name(task)}. It was {why}.")
        failed_itself = task.status == "failed" and not stop
        wanted = spec.notify == "task" or (spec.notify == "graph" and failed_itself)
        if wanted and self._local(spec.creator) and not self._ended_by_creator(task):
            self._add(spec.creator, self._ending(task))

    def _ended_by_creator(self, task: Task) -> bool:
        if stop := task.current_stop:
            return stop.by == task.spec.creator
        attempt = task.latest
        return bool(attempt and attempt.holder == task.spec.creator and attempt.outcome != "lost")

    def _ending(self, task: Task) -> str:
        view = Views(self.node).row(task, EXCERPT_CHARS)
        by = f" by {view.worker}" if task.status == "completed" else ""
        detail = one_line(view.reason or view.summary or view.result or "", EXCERPT_CHARS)
        more = f" (`swb task show {short(task.id)}` has the rest)" if view.result_cut else ""
        return (
            f"Your {_name(task)} {IN_WORDS[task.status]}{by}{': ' if detail else '.'}{detail}{more}"
        )

    def _graph_ending(self, plan: str, creator: str) -> str:
        counts = plans.counts(self._board, plan, creator)
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        return (
            f"Your graph {plan} has ended: {tally}. `swb task list --plan {short(plan)}` shows it."
        )

    def _local(self, mailbox_id: str | None) -> Mailbox | None:
        if mailbox_id and mailbox_id.startswith(self.node.host):
            return self._mail.directory.mailboxes.get(mailbox_id)
        return None

    def _add(self, mailbox_id: str | None, line: str) -> None:
        if mailbox := self._local(mailbox_id):
            self._lines.setdefault(mailbox.id, []).append(line)

    def _send(self) -> None:
        news, self._lines = self._lines, {}
        for mailbox_id, lines in news.items():
            if len(lines) > MAX_LINES:
                left_out = f"… and {len(lines) - MAX_LINES} more; `tasks` lists them."
                lines = [*lines[: MAX_LINES - 1], left_out, lines[-1]]
            self._mail.notify(self._mail.directory.mailboxes[mailbox_id], "\n".join(lines))


def _name(task: Task) -> str:
    return f"task {task.id} ({one_line(task.spec.title, 80)})"


def _assignment(task: Task) -> str:
    return f"You are assigned {_name(task)}. Start it with `task_take`."
