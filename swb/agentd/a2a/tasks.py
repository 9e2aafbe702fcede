"""A2A's methods, mapped onto tasks. The SDK parses and frames; the log is the only task store.

Callers act as one session, `a2a-gateway`, and see only the tasks that it posted. A task's `key`
holds its A2A context.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.request_handler import validate_request_params
from a2a.server.routes import create_jsonrpc_routes
from a2a.server.routes.agent_card_routes import agent_card_to_dict  # type: ignore[attr-defined]
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, MessageToJson  # type: ignore[import-untyped]
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from ulid import ULID

from swb import __version__
from swb.api import asgi
from swb.api.server import Agentd
from swb.features.sessions import Directory
from swb.features.tasks import OPEN, TaskRow
from swb.protocol.errors import NotFound, SwbError
from swb.protocol.limits import WAIT_SECONDS
from swb.protocol.tags import FOR, FROM, takes_work_from
from swb.protocol.text import one_line

RPC_PATH = "/a2a"
EARLIER_RESULTS = 5
"""How many of a context's latest results a follow-up is given."""
_STATES = {
    "in_progress": types.TaskState.TASK_STATE_WORKING,
    "completed": types.TaskState.TASK_STATE_COMPLETED,
    "failed": types.TaskState.TASK_STATE_FAILED,
    "cancelled": types.TaskState.TASK_STATE_CANCELED,
    "skipped": types.TaskState.TASK_STATE_CANCELED,
}
# Without it, a context named after a task would shadow that task in `depends_on`.
_KEY_PREFIX = "a2a:"
_ROUTING = ("required_all", "required_any")

Update = types.Task | types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent


async def application(agentd: Agentd, url: str | None) -> asgi.App:
    async def card(request: Request) -> JSONResponse:
        base = (url or str(request.base_url)).rstrip("/")
        return JSONResponse(agent_card_to_dict(_card(agentd, base + RPC_PATH)))

    handler = TaskHandler(agentd)
    await handler.start()
    routes = create_jsonrpc_routes(handler, RPC_PATH, enable_v0_3_compat=True)
    return Starlette(routes=[Route("/.well-known/agent-card.json", card), *routes])


def _card(agentd: Agentd, url: str) -> types.AgentCard:
    """A skill for each tag of a session that would take a task from this host."""
    directory = agentd.node.feature(Directory)
    holders = Counter(
        tag
        for mailbox in directory.mailboxes.values()
        if not directory.is_gone(mailbox) and takes_work_from(mailbox.tags, agentd.node.name)
        for tag in mailbox.tags
        if not tag.startswith((FOR, FROM, "member:"))
    )
    skills = [
        types.AgentSkill(
            id=tag,
            name=tag,
            description=f'Agents with it: {count}. Set metadata {{"required_all": ["{tag}"]}}.',
            tags=[tag],
        )
        for tag, count in sorted(holders.items())
    ]
    anything = types.AgentSkill(
        id="task", name="Any task", description="The first free agent does it.", tags=["task"]
    )
    bearer = types.HTTPAuthSecurityScheme(scheme="Bearer")
    return types.AgentCard(
        name=f"swb on {agentd.node.name}",
        description="A mesh of coding agents and models. Each message becomes a task for one.",
        version=__version__,
        supported_interfaces=[
            types.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        security_schemes={"token": types.SecurityScheme(http_auth_security_scheme=bearer)},
        security_requirements=[types.SecurityRequirement(schemes={"token": types.StringList()})],
        default_input_modes=["text/plain", "application/json"],
        default_output_modes=["text/plain"],
        skills=[anything, *skills],
    )


def _context(row: TaskRow) -> str:
    return (row.key or row.task_id).removeprefix(_KEY_PREFIX)


def _as_a2a(row: TaskRow) -> types.Task:
    state = _STATES.get(row.status, types.TaskState.TASK_STATE_SUBMITTED)
    status = types.TaskStatus(state=state, timestamp=row.updated_at)
    task = types.Task(id=row.task_id, context_id=_context(row), status=status)
    if remark := row.reason or row.waiting_because:
        message = task.status.message
        message.message_id, message.role = f"{row.task_id}-{row.status}", types.Role.ROLE_AGENT
        message.parts.add(text=remark)
    if row.result is not None:
        task.artifacts.add(artifact_id="result", parts=[types.Part(text=row.result)])
    return task


def _text_of(message: types.Message) -> str:
    if any(part.WhichOneof("content") not in ("text", "data") for part in message.parts):
        raise errors.ContentTypeNotSupportedError("Send text or data parts, not files.")
    texts = [MessageToJson(p.data) if p.HasField("data") else p.text for p in message.parts]
    if text := "\n".join(texts).strip():
        return text
    raise errors.InvalidParamsError("The message has no text.")


class TaskHandler(RequestHandler):
    def __init__(self, agentd: Agentd) -> None:
        self._agentd = agentd
        self._contexts: dict[str, list[str]] = {}

    async def start(self) -> None:
        async for row in self._newest_first():
            self._contexts.setdefault(_context(row), []).insert(0, row.task_id)

    @validate_request_params
    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        row = await self._post(params)
        while row.status in OPEN and not params.configuration.return_immediately:
            row = await self._next(row)
        return _as_a2a(row)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        async for update in self._follow(await self._post(params)):
            yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        row = await self._own(params.id)
        if row.status not in OPEN:
            raise errors.UnsupportedOperationError(f"The task is {row.status}. Use GetTask.")
        async for update in self._follow(row):
            yield update

    @validate_request_params
    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        return _as_a2a(await self._own(params.id))

    @validate_request_params
    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        row = await self._own(params.id)
        if row.status in OPEN:
            with suppress(errors.InvalidParamsError):  # It may end first.
                await self._call("task_cancel", me=self._me, task_id=row.task_id)
            row = await self._own(params.id)
        if row.status != "cancelled":
            raise errors.TaskNotCancelableError(f"The task is {row.status}.")
        return _as_a2a(row)

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        size = params.page_size if params.HasField("page_size") else 50
        if not 1 <= size <= 100:
            raise errors.InvalidParamsError("`pageSize` must be from 1 to 100.")
        since_ms = params.status_timestamp_after.ToMilliseconds()
        found = {
            f"{round(row.updated_at.timestamp() * 1000):015}-{row.task_id}": row
            async for row in self._newest_first()
            if params.context_id in ("", _context(row))
            and params.status in (0, _STATES.get(row.status, types.TaskState.TASK_STATE_SUBMITTED))
            and row.updated_at.timestamp() * 1000 >= since_ms
        }
        rest = sorted((key for key in found if key < (params.page_token or "~")), reverse=True)
        rows = [found[key] for key in rest[:size]]
        if params.include_artifacts:
            rows = [await self._own(row.task_id) for row in rows]
        return types.ListTasksResponse(
            tasks=map(_as_a2a, rows),
            next_page_token=rest[size - 1] if len(rest) > size else "",
            page_size=size,
            total_size=len(found),
        )

    async def on_get_extended_agent_card(self, params: Any, context: Any) -> NoReturn:
        raise errors.UnsupportedOperationError("There is only the one card.")

    async def _no_push(self, params: Any, context: Any) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def _post(self, params: types.SendMessageRequest) -> TaskRow:
        message, text = params.message, _text_of(params.message)
        await self._register()
        if message.task_id:
            await self._own(message.task_id)
            raise errors.UnsupportedOperationError(
                "A task takes one message. To follow up, send its contextId without its taskId."
            )
        # A caller that repeats a message, having missed the answer, gets the same task.
        digest = sha256(f"{self._me} {message.message_id} {text}".encode()).digest()
        task_id = str(ULID.from_bytes(digest[:16]))
        context_id = message.context_id or task_id
        if len(context_id) > 60:
            raise errors.InvalidParamsError("`contextId` may have 60 characters at most.")
        needs = [(await self._own(each)).task_id for each in message.reference_task_ids]
        for earlier in self._contexts.get(context_id, [])[-EARLIER_RESULTS:]:
            with suppress(errors.TaskNotFoundError):
                if earlier != task_id and (await self._own(earlier)).status == "completed":
                    needs.append(earlier)
        title, _, description = text.partition("\n")
        if title != one_line(title):
            title, description = one_line(title, 60) or "A2A request", text
        metadata = MessageToDict(params.metadata) | MessageToDict(message.metadata)
        await self._call(
            "task_create",
            me=self._me,
            task_id=task_id,
            key=_KEY_PREFIX + context_id,
            title=title,
            description=description.lstrip("\n"),
            depends_on=needs,
            notify=False,
            **{name: metadata[name] for name in _ROUTING if name in metadata},
        )
        if task_id not in (in_context := self._contexts.setdefault(context_id, [])):
            in_context.append(task_id)
        return await self._own(task_id)

    async def _follow(self, row: TaskRow) -> AsyncIterator[Update]:
        yield _as_a2a(row)
        while row.status in OPEN:
            before, row = row, await self._next(row)
            if row.status != before.status:
                task = _as_a2a(row)
                ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
                for artifact in task.artifacts:
                    yield types.TaskArtifactUpdateEvent(**ids, artifact=artifact, last_chunk=True)
                yield types.TaskStatusUpdateEvent(**ids, status=task.status)

    async def _next(self, row: TaskRow) -> TaskRow:
        waited = await self._call(
            "task_wait", task_id=row.task_id, status=row.status, wait_seconds=WAIT_SECONDS
        )
        task: TaskRow = waited.task
        return task

    async def _own(self, task_id: str) -> TaskRow:
        with suppress(errors.InvalidParamsError):
            for row in (await self._call("tasks", task_id=task_id, created_by=self._me)).tasks:
                assert isinstance(row, TaskRow)
                return row
        raise errors.TaskNotFoundError

    async def _newest_first(self) -> AsyncIterator[TaskRow]:
        await self._register()
        cursor: int | None = 0
        while cursor is not None:
            page = await self._call("tasks", created_by=self._me, cursor=cursor, result_chars=0)
            for row in reversed(page.tasks):
                yield row
            cursor = page.next_cursor
            await asyncio.sleep(0)  # A long list must not hold up hooks.

    async def _register(self) -> None:
        """Safe to repeat. It must be, since a session that nobody uses for weeks is forgotten."""
        session = await self._call(
            "register", harness="gateway", session_id="a2a", name="a2a-gateway", pid=0, lease=True
        )
        self._me: str = session.agent_id

    async def _call(self, name: str, /, **fields: Any) -> Any:
        operation, _ = self._agentd.node.operations[name]
        try:
            return await self._agentd.call(name, operation.from_fields(fields))
        except NotFound as error:
            raise errors.TaskNotFoundError(str(error)) from None
        except SwbError as error:
            kind = errors.InvalidParamsError if error.status < 500 else errors.InternalError
            raise kind(str(error)) from None
