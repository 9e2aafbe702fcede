"""What search finds of a task: its title, description, notes and result."""

from swb.features.mail import Mail
from swb.features.tasks.board import Board
from swb.features.tasks.events import TOPIC, Noted, TaskEvent
from swb.features.tasks.visibility import TaskVisibility
from swb.node import Event, Feature, Searchable


class TaskSearch(Feature):
    search_kinds, search_events = ("task",), TaskEvent.__subclasses__()

    def searchable(self, topic: str, event: Event | None) -> Searchable | None:
        board, mail, log = self.node.feature(Board), self.node.feature(Mail), self.node.log
        task = board.stored(topic.removeprefix(TOPIC))
        if task is None or task.is_taken_back or task.status == "unknown":
            return None
        spec, authors = task.spec, [task.spec.creator]
        texts: list[str | None] = [spec.title]  # For a snippet when nothing else matches.
        if task.has_details:
            texts.append(board.opened(task).description)
        texts += [log.event(note_id, Noted).text for note_id in task.local_note_ids]
        if attempt := task.deciding:
            texts += (attempt.summary, attempt.reason, board.result(attempt))
            authors.append(attempt.holder)
        visibility = self.node.feature(TaskVisibility)
        project = visibility.project(task) or ""
        body = "\n".join(dict.fromkeys(filter(None, texts)))  # A reason repeats its note.
        shown = ("task", task.id, spec.title, mail.label(spec.created_by), project, task.updated_ms)
        return Searchable(*shown, authors, spec.title, body, readers=visibility.readers(task))
