"""The attachments of a task, and of its result."""

from swb.features.attachments import Attachments, Source
from swb.features.sessions import Viewer
from swb.features.tasks.board import Board
from swb.features.tasks.events import TOPIC, Opened, Reported
from swb.features.tasks.model import Task
from swb.node import Feature, Node, Origin, folds
from swb.protocol.attachments import File
from swb.protocol.ids import host_of


class TaskFiles(Feature, Source):
    def setup(self, node: Node) -> None:
        self._board = node.feature(Board)
        self._attachments = node.feature(Attachments)
        self._attachments.add_source("task", self)

    def of(self, task: Task) -> tuple[list[File], list[File]]:
        """Those that it was posted with, and those of its result."""
        topic = TOPIC + task.id
        if not self._attachments.has_files(topic):
            return [], []
        given, made = self._references(task)
        return self._attachments.files(topic, given), self._attachments.files(topic, made)

    def _references(self, task: Task) -> tuple[list[str], list[str]]:
        attempt, made = task.deciding, list[str]()
        for event, _ in self.node.log.events_of(TOPIC + task.id) if attempt else ():
            if isinstance(event, Reported) and attempt and event.attempt == attempt.id:
                made += event.artifacts
        return list(self._board.opened(task).artifacts), made

    def find(self, typed: str, viewer: Viewer) -> str | None:
        return next(filter(viewer.sees, self.topics(self._board.full_id(typed))), None)

    def topics(self, item_id: str) -> list[str]:
        task = self._board.stored(item_id)
        return [TOPIC + item_id] if task and task.stamp and not task.deleted else []

    def artifacts(self, topic: str) -> list[str]:
        task = self._board.stored(topic.removeprefix(TOPIC))
        given, made = self._references(task) if task and task.stamp else ([], [])
        return given + made

    @folds
    def _opened(self, event: Opened, origin: Origin) -> None:
        if event.artifacts:
            # Without an assignee, nobody knows who will take it. Its home is the one to stay on.
            spec = event.spec
            hosts = [host_of(spec.assignee)] if spec.assignee else {spec.home} - {origin.host}
            self._attachments.name(event.topic, origin, event.artifacts, hosts)

    @folds
    def _reported(self, event: Reported, origin: Origin) -> None:
        if event.artifacts:
            self._attachments.name(event.topic, origin, event.artifacts, event.for_hosts)
