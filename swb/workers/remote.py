"""The back end for a remote agent that speaks A2A."""

import asyncio
import logging
import os
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import httpx
from a2a import types
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientConfig, ClientFactory
from a2a.utils.errors import A2AError
from google.protobuf.json_format import MessageToJson  # type: ignore[import-untyped]

from swb.protocol.errors import InvalidArgument
from swb.workers.backend import Backend, Job, JobFailed, Unavailable

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "SWB_A2A_TOKEN"
CANCEL_TIMEOUT_S = 10
LONGEST_POLL_GAP_S = 5
MAX_FAILED_POLLS = 12
MAX_SKILL_TAGS = 48  # A session may declare 64 tags in all.

_State = types.TaskState
_UNFINISHED = (
    _State.TASK_STATE_UNSPECIFIED,
    _State.TASK_STATE_SUBMITTED,
    _State.TASK_STATE_WORKING,
)


class RemoteBackend(Backend):
    name = "a2a"
    _client: Client

    def __init__(self, url: str, folder: Path = Path()) -> None:
        self._files = folder.absolute() / "a2a-files"
        self._url = url.removesuffix("/.well-known/agent-card.json")

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with httpx.AsyncClient(
            timeout=httpx.Timeout(300, connect=10),
            limits=httpx.Limits(max_connections=None),
            event_hooks={"request": [self._authorize]},
        ) as http:
            try:
                card = await A2ACardResolver(http, self._url).get_agent_card()
                # With `polling`, an agent that can't stream names its task at once, so that a
                # cancel can be passed on.
                config = ClientConfig(
                    polling=True,
                    httpx_client=http,
                    supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
                )
                self._client = ClientFactory(config).create(card)
            except (A2AError, ValueError, httpx.InvalidURL) as error:
                raise InvalidArgument(
                    f"No A2A agent at {self._url}: {str(error).rstrip('.')}. "
                    f"If it needs a token, set {TOKEN_VARIABLE}."
                ) from None
            skills = [re.sub(r"[^\w.:/-]+", "-", skill.id)[:90] for skill in card.skills]
            self.tags = ["a2a", *(f"skill:{skill}" for skill in skills[:MAX_SKILL_TAGS])]
            yield

    async def _authorize(self, request: httpx.Request) -> None:
        # The card says where calls go, and must not be able to send the token to someone else.
        ours, theirs = urlsplit(self._url), request.url
        same_site = theirs.host == ours.hostname and theirs.scheme in (ours.scheme, "https")
        if same_site and (token := os.environ.get(TOKEN_VARIABLE)):
            request.headers["Authorization"] = f"Bearer {token}"

    async def run(self, job: Job) -> str:
        task = types.Task()
        id_known = asyncio.Event()
        following = asyncio.create_task(self._follow(job, task, id_known))
        following.add_done_callback(lambda _: id_known.set())
        try:
            await asyncio.shield(following)
        except asyncio.CancelledError:
            await self._cancel(task, id_known)
            raise
        finally:
            following.cancel()
        job.conversation = task.context_id
        said = "\n".join(map(self._text, task.status.message.parts))
        result = "\n\n".join("".join(map(self._text, each.parts)) for each in task.artifacts)
        if task.status.state == _State.TASK_STATE_COMPLETED:
            return result or said
        state = _State.Name(task.status.state).removeprefix("TASK_STATE_").lower()
        raise JobFailed(f"The remote agent's task is {state}. {said}".strip(), result)

    def _text(self, part: types.Part) -> str:
        match part.WhichOneof("content"):
            case "data":
                return str(MessageToJson(part.data))
            case "raw" if not part.media_type.startswith("text/"):
                # The agent chose the name, so it must not be able to reach or replace another file.
                name = re.sub(r"[^\w.-]", "_", part.filename, flags=re.ASCII)[-100:] or "file"
                path = self._files / f"{sha256(part.raw).hexdigest()[:16]}-{name}"
                self._files.mkdir(exist_ok=True)
                path.write_bytes(part.raw)
                return f"[A file of {len(part.raw)} bytes, kept on the worker's host as {path}]"
            case _:
                return str(part.text or part.url or part.raw.decode(errors="replace"))

    async def _follow(self, job: Job, task: types.Task, id_known: asyncio.Event) -> None:
        """Keep `task` up to date until it needs no more waiting for."""
        message = types.Message(
            message_id=str(uuid.uuid4()),
            context_id=job.conversation,
            role=types.Role.ROLE_USER,
            parts=[types.Part(text=job.prompt)],
        )
        stream = self._client.send_message(types.SendMessageRequest(message=message))
        try:
            async with aclosing(cast(Any, stream)):
                async for event in stream:
                    _apply(event, task)
                    id_known.set()
                    if task.status.state not in _UNFINISHED:
                        return
        except A2AError as error:
            if not task.id:
                unreachable = isinstance(error, A2AClientError)
                raise (Unavailable if unreachable else JobFailed)(f"{self._url}: {error}") from None
            log.warning("Lost the stream of %s, and will poll: %s", task.id, error)
        await self._poll(task)

    async def _poll(self, task: types.Task) -> None:
        gap_s, failures = 0.05, 0
        while task.status.state in _UNFINISHED:
            await asyncio.sleep(gap_s)
            gap_s = min(gap_s * 2, LONGEST_POLL_GAP_S)
            try:
                task.CopyFrom(await self._client.get_task(types.GetTaskRequest(id=task.id)))
                failures = 0
            except A2AError as error:
                failures += 1
                if failures == MAX_FAILED_POLLS or not isinstance(error, A2AClientError):
                    raise JobFailed(f"Lost the remote task {task.id}: {error}") from None

    async def _cancel(self, task: types.Task, id_known: asyncio.Event) -> None:
        try:
            async with asyncio.timeout(CANCEL_TIMEOUT_S):
                await id_known.wait()
                if task.id and task.status.state in _UNFINISHED:
                    await self._client.cancel_task(types.CancelTaskRequest(id=task.id))
        except (A2AError, TimeoutError) as error:
            log.warning("The remote task %s may still be running: %r", task.id, error)


def _apply(event: types.StreamResponse, task: types.Task) -> None:
    match event.WhichOneof("payload"):
        case "task":
            task.CopyFrom(event.task)
        case "message":
            task.context_id = event.message.context_id
            task.status.message.CopyFrom(event.message)
            if not task.id:
                task.status.state = _State.TASK_STATE_COMPLETED
        case "status_update":
            update = event.status_update
            task.id, task.context_id = update.task_id, update.context_id
            task.status.CopyFrom(update.status)
        case "artifact_update":
            new = event.artifact_update.artifact
            old = next((a for a in task.artifacts if a.artifact_id == new.artifact_id), None)
            if old is None:
                task.artifacts.append(new)
            elif event.artifact_update.append:
                old.parts.extend(new.parts)
            else:
                old.CopyFrom(new)
