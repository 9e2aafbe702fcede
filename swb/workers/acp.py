"""The back end for harnesses that speak the Agent Client Protocol."""

from typing import Any, cast

import acp
from acp import schema

from swb.harnesses.shared.headless import Acp, Permissions
from swb.workers import children
from swb.workers.backend import CutOff, Job, JobFailed, Unavailable, Usage
from swb.workers.headless import HarnessBackend

_AUTH_REQUIRED = -32000


class _Listener:
    """Our side of one connection: it keeps the answer, and answers requests for permission."""

    def __init__(self, permissions: Permissions) -> None:
        self._permissions = permissions
        self.answer: list[str] = []
        self._kinds: dict[str, str | None] = {}

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self.answer.append(text)
            case schema.ToolCallStart():
                self._kinds[update.tool_call_id] = update.kind
                # What came before a tool call was commentary.
                self.answer.clear()

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        """Nobody is there to ask, so only what the worker's owner allowed is allowed."""
        self.answer.clear()
        kind = tool_call.kind or self._kinds.get(tool_call.tool_call_id)
        allowed = self._permissions == "full" or (self._permissions, kind) == ("edit", "edit")
        for option in options:
            if option.kind == ("allow_once" if allowed else "reject_once"):
                chosen = schema.AllowedOutcome(option_id=option.option_id)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome())


class AcpBackend(HarnessBackend):
    """One process for each job: a cancel can end it whole, and an idle worker costs nothing."""

    async def run(self, job: Job) -> str:
        launch = self._harness.headless
        assert isinstance(launch, Acp)
        model = [launch.model_flag, self.model] if launch.model_flag and self.model else []
        command = [self._program, *self.arguments, *launch.words, *model]
        listener = _Listener(self.permissions)
        environment = children.inherited_environment() | job.identity
        async with children.started(command, self.folder, environment) as child:
            agent = acp.connect_to_agent(cast(acp.Client, listener), child.stdin, child.stdout)
            try:
                # A conversation that can't be loaded is forgotten, so that the next job can run.
                session_id, job.conversation = job.conversation, None
                await agent.initialize(acp.PROTOCOL_VERSION)
                if session_id:
                    await agent.load_session(str(self.folder), session_id, [])
                else:
                    session_id = (await agent.new_session(str(self.folder))).session_id
                if self.model and not model:
                    await agent.set_config_option("model", session_id, self.model)
                job.conversation = session_id
                # Loading a session replays its earlier answers, which aren't this job's.
                listener.answer.clear()
                prompt = schema.TextContentBlock(text=self._prompt(job))
                response = await agent.prompt(job.conversation, [prompt])
            except acp.RequestError as error:
                busy = error.code in (_AUTH_REQUIRED, 429)
                reason = f"{self.name}: {error} {error.data or ''}".strip()
                raise (Unavailable if busy else JobFailed)(reason) from None
            except ConnectionError:
                raise JobFailed(f"{self.name} ended without an answer. {child.errors}") from None
            finally:
                await agent.close()
        # The protocol has no stable field for tokens. Gemini has one of its own.
        for used in (response.field_meta or {}).get("quota", {}).get("model_usage", []):
            tokens = used["token_count"]
            job.usage.append(Usage(used["model"], tokens["input_tokens"], tokens["output_tokens"]))
        answer = "".join(listener.answer)
        if response.stop_reason != "end_turn":
            raise CutOff(f"{self.name} stopped early ({response.stop_reason}).", answer)
        return answer
