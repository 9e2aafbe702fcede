"""A task and its conversation in A2A's terms, and how a caller's messages are kept on the task.

The first message is the task's title and description, and each later one is a note.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from a2a import types
from a2a.utils import errors
from google.protobuf import json_format  # type: ignore[import-untyped]

from swb.agentd.a2a.gateway import Gateway
from swb.features.tasks import TaskRow
from swb.protocol.envelope import Envelope
from swb.protocol.text import one_line

State = types.TaskState
Role = types.Role

# Without it, a context named after a task would shadow that task in `depends_on`.
KEY_PREFIX = "a2a:"
_STATES = {
    "in_progress": State.TASK_STATE_WORKING,
    "completed": State.TASK_STATE_COMPLETED,
    "failed": State.TASK_STATE_FAILED,
    "cancelled": State.TASK_STATE_CANCELED,
    "skipped": State.TASK_STATE_CANCELED,
}
_NOTE = re.compile(r"\[A2A message(?: answering ([0-9A-Z ]+))?: (.*)\]\n((?s:.*))")


def text_of(message: types.Message) -> str:
    if any(part.WhichOneof("content") not in ("text", "data") for part in message.parts):
        raise errors.ContentTypeNotSupportedError("Send text or data parts, not files.")
    texts = [
        json_format.MessageToJson(part.data) if part.HasField("data") else part.text
        for part in message.parts
    ]
    if text := "\n".join(texts).strip():
        return text
    raise errors.InvalidParamsError("The message has no text.")


def as_task_fields(message_id: str, text: str) -> dict[str, Any]:
    title, _, description = text.partition("\n")
    if title != one_line(title):
        title, description = one_line(title, 60) or "A2A request", text
    description = description.lstrip("\n")
    kept = {"message_id": message_id, "before_description": text.removesuffix(description)}
    return {"title": title, "description": description, "options": {"a2a": kept}}


def as_note(message_id: str, text: str, questions: Sequence[Envelope]) -> str:
    answering = " ".join([" answering", *(each.msg_id for each in questions)]) if questions else ""
    return f"[A2A message{answering}: {message_id}]\n{text}"


def context_of(row: TaskRow) -> str:
    return (row.key or row.task_id).removeprefix(KEY_PREFIX)


def status_of(gateway: Gateway, row: TaskRow) -> types.TaskStatus:
    state = _STATES.get(row.status, State.TASK_STATE_SUBMITTED)
    status = types.TaskStatus(state=state, timestamp=row.updated_at)
    if questions := gateway.questions(row.task_id):
        status.state = State.TASK_STATE_INPUT_REQUIRED
        status.timestamp.FromDatetime(max(row.updated_at, questions[-1].sent_at))
        bodies = [each.body for each in questions]
        status.message.CopyFrom(_message(row, questions[-1].msg_id, Role.ROLE_AGENT, *bodies))
    elif remark := row.reason or row.waiting_because:
        message_id = f"{row.task_id}-{row.status}"
        status.message.CopyFrom(_message(row, message_id, Role.ROLE_AGENT, remark))
    return status


def as_a2a(gateway: Gateway, row: TaskRow) -> types.Task:
    """`row` must be the task in full."""
    task = types.Task(id=row.task_id, context_id=context_of(row), status=status_of(gateway, row))
    task.history.extend(_history(gateway, row))
    if row.result is not None:
        task.artifacts.add(artifact_id="result", parts=_parts_of(row.result))
    return task


def _history(gateway: Gateway, row: TaskRow) -> Iterator[types.Message]:
    match row.options.get("a2a"):
        case {"message_id": str(message_id), "before_description": str(start)}:
            yield _message(row, message_id, Role.ROLE_USER, start + row.description)
        case _:  # A retry may have replaced the options.
            text = f"{row.title}\n\n{row.description}".strip()
            yield _message(row, row.task_id, Role.ROLE_USER, text)
    for note in row.notes:
        if note.by in (row.created_by, gateway.agent_id) and (found := _NOTE.fullmatch(note.text)):
            answered, message_id, text = found.groups("")
            for question in filter(None, map(gateway.past_question, answered.split())):
                yield _message(row, question.msg_id, Role.ROLE_AGENT, question.body)
            yield _message(row, message_id, Role.ROLE_USER, text)
    for question in gateway.questions(row.task_id):
        yield _message(row, question.msg_id, Role.ROLE_AGENT, question.body)


def _message(row: TaskRow, message_id: str, role: types.Role, *texts: str) -> types.Message:
    parts = [types.Part(text=text) for text in texts]
    ids: dict[str, Any] = {"task_id": row.task_id, "context_id": context_of(row)}
    return types.Message(message_id=message_id, role=role, parts=parts, **ids)


def _parts_of(result: str) -> Sequence[types.Part]:
    """A result of the form `{"parts": [...]}` is A2A's own JSON. Any other is text."""
    with suppress(json_format.ParseError):
        artifact: types.Artifact = json_format.Parse(result, types.Artifact())
        has_only_parts = [field.name for field, _ in artifact.ListFields()] == ["parts"]
        if has_only_parts and all(part.WhichOneof("content") for part in artifact.parts):
            return list(artifact.parts)
    return [types.Part(text=result)]
