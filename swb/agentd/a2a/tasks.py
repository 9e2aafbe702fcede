"""A2A's methods, mapped onto tasks. The SDK parses and frames; the log is the only task store.

Callers see only the tasks that the gateway posted. A task's `key` holds its A2A context.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from hashlib import sha256
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.server.request_handlers.request_handler import validate_request_params
from a2a.server.routes import create_jsonrpc_routes
from a2a.utils import errors
from a2a.utils.task import apply_history_length, validate_history_length
from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from ulid import ULID

from swb.agentd.a2a import card, convert
from swb.agentd.a2a.convert import State
from swb.agentd.a2a.gateway import Gateway
from swb.api import asgi
from swb.api.server import Agentd
from swb.protocol.text import without_controls

RPC_PATH = "/a2a"
EARLIER_RESULTS = 5
"""How many of a context's latest results a follow-up is given."""
MAX_ID_CHARS = 200
MAX_LATER_BYTES = 15_000
"""A later message must fit in mail, and with its heading in a note."""
_ROUTING = ("required_all", "required_any")
_ENDED = (State.TASK_STATE_COMPLETED, State.TASK_STATE_FAILED, State.TASK_STATE_CANCELED)
_CALLERS_TURN = (*_ENDED, State.TASK_STATE_INPUT_REQUIRED)

Update = types.Task | types.TaskStatusUpdateEvent | types.TaskArtifactUpdateEvent


async def application(agentd: Agentd, url: str | None) -> asgi.App:
    handler = TaskHandler(Gateway(agentd))
    await handler.start()
    [sdk] = create_jsonrpc_routes(handler, RPC_PATH, enable_v0_3_compat=True)

    async def get_card(request: Request) -> Response:
        base = (url or str(request.base_url)).rstrip("/")
        return card.respond(agentd.node, request, base + RPC_PATH)

    async def rpc(request: Request) -> Any:
        return await _refusal_of_type(request) or await sdk.endpoint(request)

    return Starlette(routes=[Route(card.PATH, get_card), Route(RPC_PATH, rpc, methods=["POST"])])


async def _refusal_of_type(request: Request) -> Response | None:
    """JSON is taken whatever its label says, since that is how `curl -d` sends it."""
    try:
        if "json" not in request.headers.get("Content-Type", "json").lower():
            await request.json()
    except (ValueError, RecursionError):
        code = errors.JSON_RPC_ERROR_CODE_MAP[errors.ContentTypeNotSupportedError]
        error = {"code": code, "message": "Send JSON, with `Content-Type: application/json`."}
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error})
    return None


class TaskHandler(RequestHandler):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._contexts: dict[str, list[str]] = {}
        self._adding = asyncio.Lock()

    async def start(self) -> None:
        await self._gateway.start()
        async for row in self._gateway.newest_first():
            self._contexts.setdefault(convert.context_of(row), []).insert(0, row.task_id)

    @validate_request_params
    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        task = await self._receive(params)
        while not (task.status.state in _CALLERS_TURN or params.configuration.return_immediately):
            task = await self._next(task)
        return apply_history_length(task, params.configuration)

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        task = await self._receive(params)
        yield apply_history_length(task, params.configuration)
        async for update in self._follow(task, until=_CALLERS_TURN):
            yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        task = self._get(params.id)
        if task.status.state in _ENDED:
            raise errors.UnsupportedOperationError("The task has ended. Use GetTask.")
        yield task
        async for update in self._follow(task, until=_ENDED):
            yield update

    @validate_request_params
    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        validate_history_length(params)
        return apply_history_length(self._get(params.id), params)

    @validate_request_params
    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        gateway, task = self._gateway, self._get(params.id)
        if task.status.state not in _ENDED:
            with suppress(errors.InvalidParamsError):  # It may end first.
                await gateway.call("task_cancel", me=gateway.agent_id, task_id=task.id)
        if (row := gateway.task(task.id)).status != "cancelled":
            raise errors.TaskNotCancelableError(f"The task is {row.status}.")
        return convert.as_a2a(gateway, row)

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        size = params.page_size if params.HasField("page_size") else 50
        if not 1 <= size <= 100:
            raise errors.InvalidParamsError("`pageSize` must be from 1 to 100.")
        validate_history_length(params)
        since_ms, found = params.status_timestamp_after.ToMilliseconds(), {}
        async for row in self._gateway.newest_first():
            context_id, status = convert.context_of(row), convert.status_of(self._gateway, row)
            at_ms = status.timestamp.ToMilliseconds()
            is_wanted = params.context_id in ("", context_id) and params.status in (0, status.state)
            if is_wanted and at_ms >= since_ms:
                task = types.Task(id=row.task_id, context_id=context_id, status=status)
                found[f"{at_ms:015}-{row.task_id}"] = task
        rest = sorted((key for key in found if key < (params.page_token or "~")), reverse=True)
        tasks = [found[key] for key in rest[:size]]
        for task in tasks:
            if params.include_artifacts:
                task.artifacts.extend(self._get(task.id).artifacts)
            if params.history_length:
                task.history.extend(self._get(task.id).history[-params.history_length :])
        return types.ListTasksResponse(
            tasks=tasks,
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

    def _get(self, task_id: str) -> types.Task:
        return convert.as_a2a(self._gateway, self._gateway.task(task_id))

    async def _receive(self, params: types.SendMessageRequest) -> types.Task:
        message, text = params.message, convert.text_of(params.message)
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if len(message.message_id) > MAX_ID_CHARS or not message.message_id.isprintable():
            raise errors.InvalidParamsError(
                f"`messageId` must be one line, of {MAX_ID_CHARS} characters at most."
            )
        if not message.task_id:
            return self._get(await self._post(params, text))
        # A caller that hangs up must not leave a reply without its note.
        await asyncio.shield(self._add_to_task(message, without_controls(text)))
        return self._get(message.task_id)

    async def _post(self, params: types.SendMessageRequest, text: str) -> str:
        gateway, message = self._gateway, params.message
        # A caller that repeats a message, having missed the answer, gets the same task.
        digest = sha256(f"{gateway.agent_id} {message.message_id} {text}".encode()).digest()
        task_id = str(ULID.from_bytes(digest[:16]))
        context_id = message.context_id or task_id
        if len(context_id) > 60:
            raise errors.InvalidParamsError("`contextId` may have 60 characters at most.")
        needs = [gateway.task(each).task_id for each in message.reference_task_ids]
        for earlier in self._contexts.get(context_id, [])[-EARLIER_RESULTS:]:
            with suppress(errors.TaskNotFoundError):
                if earlier != task_id and gateway.task(earlier).status == "completed":
                    needs.append(earlier)
        metadata = MessageToDict(params.metadata) | MessageToDict(message.metadata)
        await gateway.call(
            "task_create",
            me=gateway.agent_id,
            task_id=task_id,
            key=convert.KEY_PREFIX + context_id,
            depends_on=needs,
            notify=False,
            **convert.as_task_fields(message.message_id, text),
            **{name: metadata[name] for name in _ROUTING if name in metadata},
        )
        if task_id not in (in_context := self._contexts.setdefault(context_id, [])):
            in_context.append(task_id)
        return task_id

    async def _add_to_task(self, message: types.Message, text: str) -> None:
        """It is the reply to each open question, and a note, which whoever holds the task gets."""
        gateway = self._gateway
        async with self._adding:
            task = self._get(message.task_id)
            if message.context_id not in ("", task.context_id):
                raise errors.InvalidParamsError(f"That task's contextId is {task.context_id}.")
            earlier = [(each.message_id, each.parts[0].text) for each in task.history[1:]]
            if (message.message_id, text) in earlier:
                return
            if task.status.state in _ENDED:
                raise errors.UnsupportedOperationError(
                    "The task has ended. To follow up, send its contextId without its taskId."
                )
            if len(text.encode()) > MAX_LATER_BYTES:
                raise errors.InvalidParamsError(
                    f"A later message to a task may have {MAX_LATER_BYTES:,} bytes at most."
                )
            questions = gateway.questions(task.id)
            note = convert.as_note(message.message_id, text, questions)
            for question in questions:
                await gateway.reply(question, text)
            await gateway.call("task_update", me=gateway.agent_id, task_id=task.id, note=note)

    async def _follow(self, task: types.Task, until: tuple[State, ...]) -> AsyncIterator[Update]:
        ids: dict[str, Any] = {"task_id": task.id, "context_id": task.context_id}
        while task.status.state not in until:
            task = await self._next(task)
            for artifact in task.artifacts:
                yield types.TaskArtifactUpdateEvent(**ids, artifact=artifact, last_chunk=True)
            yield types.TaskStatusUpdateEvent(**ids, status=task.status)

    async def _next(self, task: types.Task) -> types.Task:
        """The task, once it has another state or another question."""

        def summary(status: types.TaskStatus) -> tuple[State, str]:
            return status.state, status.message.message_id

        while summary((now := self._get(task.id)).status) == summary(task.status):
            await self._gateway.wait_for_change(task.id)
        return now
