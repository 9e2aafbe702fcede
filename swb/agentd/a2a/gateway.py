"""`a2a-gateway`, the one session that all A2A callers act as, and the questions mailed to it.

A question is mail from the holder of one of the gateway's tasks. It is open for as long as it stays
in the gateway's inbox, so it outlasts a restart.
"""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from a2a.utils import errors

from swb.api.server import Agentd
from swb.features.mail import InboxEntry, Inboxes
from swb.features.sessions import Directory
from swb.features.tasks import Board, Task, TaskRow, Views
from swb.protocol.envelope import Envelope
from swb.protocol.errors import NotFound, SwbError
from swb.protocol.limits import WAIT_SECONDS

log = logging.getLogger("swb")

SUMMARY = "Mail me to ask the A2A caller of a task that you hold."
# A task's id, or its last 6 characters.
_TASK_ID = re.compile(r"\b(?:[0-9A-Z]{26}|[0-9A-Z]{6})\b")


class Gateway:
    def __init__(self, agentd: Agentd) -> None:
        self._agentd = agentd
        node = self.node = agentd.node
        self._board, self._directory = node.feature(Board), node.feature(Directory)
        self._inboxes = node.feature(Inboxes)
        self._questions: dict[str, list[InboxEntry]] = {}  # By task.

    async def start(self) -> None:
        await self.register()
        after = 0
        while (position := self._read_mail(after)) != after:
            after = position
        self.node.spawn(self._listen(after))

    async def register(self) -> None:
        """Safe to repeat, which renews the session's lease."""
        identity = {"harness": "gateway", "session_id": "a2a", "name": "a2a-gateway", "pid": 0}
        session = await self.call("register", **identity, lease=True, summary=SUMMARY)
        self.agent_id: str = session.agent_id
        self._me = self._directory.own(self.agent_id)

    async def call(self, name: str, /, **fields: Any) -> Any:
        """Run an operation. A refusal is raised as A2A's own error."""
        operation, _ = self.node.operations[name]
        try:
            return await self._agentd.call(name, operation.from_fields(fields))
        except NotFound as error:
            raise errors.TaskNotFoundError(str(error)) from None
        except SwbError as error:
            kind = errors.InvalidParamsError if error.status < 500 else errors.InternalError
            raise kind(str(error)) from None

    # Its tasks

    def task(self, task_id: str) -> TaskRow:
        if found := self._own(task_id):
            return Views(self.node).full(found)
        raise errors.TaskNotFoundError

    async def newest_first(self) -> AsyncIterator[TaskRow]:
        """Without their descriptions, notes or results."""
        cursor: int | None = 0
        while cursor is not None:
            page = await self.call("tasks", created_by=self.agent_id, cursor=cursor, result_chars=0)
            for row in reversed(page.tasks):
                yield row
            cursor = page.next_cursor
            await asyncio.sleep(0)  # A long list must not hold up hooks.

    async def wait_for_change(self, task_id: str) -> None:
        """It may return with nothing changed, since nothing announces that a question expired."""
        with suppress(TimeoutError):
            async with asyncio.timeout(WAIT_SECONDS):
                await self.node.wait_woken([("task", task_id), ("inbox", self._me.id)])

    def _own(self, typed: str) -> Task | None:
        with suppress(SwbError):
            task = self._board.find(typed, committed=True)
            return task if self._is_own(task) else None
        return None

    def _is_own(self, task: Task) -> bool:
        creator = task.spec.creator
        return creator == self._me.id or creator in self._directory.predecessors(self._me)

    # Questions

    def questions(self, task_id: str) -> list[Envelope]:
        """Those that are open, oldest first."""
        entries = self._questions.get(task_id, [])
        return [each.sent.envelope for each in entries if self._is_open(each, task_id)]

    def past_question(self, msg_id: str) -> Envelope | None:
        """None if it has been pruned."""
        sent = (each for _, each in self._inboxes.find(msg_id) if self._me.id in each.recipients)
        return next((each.envelope for each in sent), None)

    async def reply(self, message: Envelope, text: str) -> None:
        await self.call("reply", me=self.agent_id, msg_id=message.msg_id, body=text)

    async def _listen(self, after: int) -> None:
        while True:
            unread = partial(self._inboxes.waiting, self._me.id, after=after, limit=1)
            await self.node.wait_for([("inbox", self._me.id)], unread, WAIT_SECONDS)
            after = self._read_mail(after)
            with suppress(errors.A2AError):  # The disk may be full.
                await self.register()

    def _read_mail(self, after: int) -> int:
        entries = self._inboxes.waiting(self._me.id, after=after)
        for entry in entries:
            held = [task.id for task in self._board.open.values() if self._holds(entry, task)]
            message = entry.sent.envelope
            words = _TASK_ID.findall(" ".join([message.body, *(message.artifacts or ())]))
            named = {task.id for word in words if (task := self._own(word))}
            meant = [task_id for task_id in held if task_id in named or not named]
            if len(meant) == 1 and not message.room:
                self._questions.setdefault(meant[0], []).append(entry)
                self.node.spawn(self._keep_open(entry, meant[0]))
            else:
                self.node.spawn(self._dismiss(entry, _why_not_passed_on(entry, held)))
        if entries:
            self._inboxes.mark_shown(self._me.id, entries)
            self.node.wake(("inbox", self._me.id))
        return entries[-1].local_id if entries else after

    def _holds(self, entry: InboxEntry, task: Task) -> bool:
        is_senders = task.running is not None and task.running.holder == entry.sent.sender
        return is_senders and self._is_own(task)

    def _is_open(self, entry: InboxEntry, task_id: str) -> bool:
        task = self._board.stored(task_id)
        is_unanswered = self._inboxes.entry(self._me.id, entry.local_id)
        return bool(task and self._holds(entry, task) and is_unanswered)

    async def _keep_open(self, entry: InboxEntry, task_id: str) -> None:
        while self._is_open(entry, task_id):
            await self.wait_for_change(task_id)
        self._questions[task_id].remove(entry)
        if not self._questions[task_id]:
            del self._questions[task_id]
        if self._inboxes.entry(self._me.id, entry.local_id):
            # A holder that ended the task itself is no longer waiting for an answer.
            task = self._board.stored(task_id)
            stop = task and task.current_stop
            text = f"Task {task_id} was {stop.status}, so no answer will come." if stop else ""
            await self._dismiss(entry, text)

    async def _dismiss(self, entry: InboxEntry, reply: str) -> None:
        message = entry.sent.envelope
        try:
            if reply:
                await self.reply(message, reply)
            else:
                await self.call("ack", me=self.agent_id, msg_id=message.msg_id)
        except errors.A2AError as error:
            log.warning("The A2A gateway can't answer %s: %s", message.msg_id, error)


def _why_not_passed_on(entry: InboxEntry, held: list[str]) -> str:
    """Empty for mail that wants no answer: two programs could answer each other for ever."""
    message = entry.sent.envelope
    if entry.sent.is_notice or message.room or (message.in_reply_to and not held):
        return ""
    if not held:
        return (
            f"Nothing was passed on, since you hold no task that {message.to} posted. "
            "Write to the `created_by` of your task."
        )
    return (
        "Nothing was passed on. Send it again, and name in it the one task that it is about. "
        f"You hold {', '.join(held[:20])}."
    )
