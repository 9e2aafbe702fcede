"""The answers of the task operations."""

from collections.abc import Iterable

from msgspec import Struct

from swb.features.tasks import drawing
from swb.features.tasks.events import Status
from swb.features.tasks.rows import TaskRow
from swb.node import Answer, Block, Line


class TaskState(Answer):
    task_id: str
    status: Status
    waiting_because: str | None = None

    def view(self) -> Iterable[Block]:
        yield f"{self.task_id}: {self.status}"
        if self.waiting_because:
            yield Line(f"Waiting, because {self.waiting_because}.", "yellow")


class PostedGraph(Answer):
    plan: str
    task_ids: list[str]  # In the order given.
    keys: dict[str, str]
    warnings: list[str] = []

    def view(self) -> Iterable[Block]:
        yield f"Posted {len(self.task_ids)} tasks. Follow them: swb task list --plan {self.plan}"
        yield from (Line(warning, "yellow") for warning in self.warnings)


class Taken(Answer):
    task: TaskRow | None

    def view(self) -> Iterable[Block]:
        yield from drawing.details(self.task) if self.task else [Line("No task for you.", "dim")]


class Refusal(Struct):
    task_id: str
    error: str
    code: str


class Batched(Answer):
    tasks: list[TaskRow]
    refused: list[Refusal]


class Affected(Answer):
    task_id: str
    status: str
    affected: list[str]  # Every task that the call itself changed.

    def view(self) -> Iterable[Block]:
        others = len(set(self.affected) - {self.task_id})
        yield f"{self.task_id}: {self.status}" + (f", with {others} more" if others else "")


class Resumed(Answer):
    was_paused: bool
    unheard: list[str]

    def view(self) -> Iterable[Block]:
        if not self.was_paused:
            yield "This host was already giving out its tasks."
        else:
            unheard = f", without word from {', '.join(self.unheard)}" if self.unheard else ""
            yield f"This host gives out its tasks again{unheard}."


class TaskList(Answer):
    tasks: list[TaskRow]  # Oldest first.
    next_cursor: int | None
    next_after: int
    deleted: list[str] = []  # Only with `after`.

    def view(self) -> Iterable[Block]:
        yield from drawing.graph(self.tasks)
        if self.deleted:
            yield Line(f"Deleted: {', '.join(self.deleted)}", "dim")
        elif not self.tasks:
            yield Line("No tasks. Post one with `swb task create TITLE`.", "dim")
        if self.next_cursor:
            yield Line(f"Older: swb task list --cursor {self.next_cursor}", "dim")


class Shown(Answer):
    task: TaskRow
    related: list[TaskRow] = []  # It, and what it is joined to directly.

    def view(self) -> Iterable[Block]:
        if len(self.related) > 1:
            yield from drawing.graph(self.related, marked=self.task.task_id)
            yield ""
        yield from drawing.details(self.task)


class Waited(Shown):
    def exit_code(self) -> int:
        return 0 if self.task.status in ("completed", "skipped") else 3
