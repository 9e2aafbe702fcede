"""The back end for a model's API, through pydantic-ai."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from msgspec.structs import replace
from pydantic_ai import Agent, AgentRunResult, UsageLimits
from pydantic_ai.exceptions import AgentRunError, OutputTokenLimitExceeded, UsageLimitExceeded
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset

from swb.protocol.errors import InvalidArgument
from swb.workers.backend import Backend, CutOff, Job, JobFailed
from swb.workers.metering import ContextFull, MeteredModel, RetryPolicy, connect, is_ollama_cloud

INSTRUCTIONS = (
    "You are a worker in a team of agents, and nobody can answer a question from you. "
    "Do what the brief asks. Your final message is the result: make it complete in itself."
)


def _is_hosted(name: str, client: Model) -> bool:
    on_ollama_com = is_ollama_cloud(client.base_url or "")
    return on_ollama_com or name.endswith("cloud") or not name.startswith("ollama:")


class ModelBackend(Backend):
    role_tags = ("worker", "metered")

    def __init__(
        self,
        model: str,
        *,
        fallbacks: Sequence[str] = (),
        base_url: str | None = None,
        instructions: str | None = None,
        max_output_tokens: int | None = None,
        retry_policy: RetryPolicy | None = None,
        toolsets: Sequence[AbstractToolset[Any]] = (),
        max_rounds: int = 25,
        tags: Sequence[str] = (),
    ) -> None:
        """`base_url` is for `model` alone, so that a fallback's key never goes there."""
        self.model = model
        self.name = model.partition(":")[2].rpartition("/")[2]
        self._models = [(model, connect(model, base_url))]
        self._models += [(fallback, connect(fallback)) for fallback in fallbacks]
        self.tags = [*tags, *(["tools"] if toolsets else [])]
        # Correct what the model's name alone would say about where a task's text goes.
        if base_url and model.startswith("openai"):
            self.tags.append("provider:custom")
        if model.startswith("ollama:") and any(_is_hosted(*each) for each in self._models):
            self.tags.append("host:cloud")
        self._instructions = instructions or ""
        self._max_output_tokens = max_output_tokens
        self._retry_policy = retry_policy
        self._toolsets = toolsets
        self._max_rounds = max_rounds
        self._agent = Agent(name="worker", toolsets=toolsets, retries=3)

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for _, model in self._models:
                await stack.enter_async_context(model)
            for toolset in self._toolsets:
                try:
                    await stack.enter_async_context(toolset)
                except Exception as error:
                    raise InvalidArgument(f"Can't start {toolset.label}: {error}") from error
            yield

    def metered(self, job: Job) -> MeteredModel:
        """This back end's models for an agent of the caller's own, charged to `job`."""
        return MeteredModel(self._models, job, self._retry_policy)

    async def run(self, job: Job) -> str:
        limits = [n for n in (job.options.max_output_tokens, self._max_output_tokens) if n]
        job.options = replace(job.options, max_output_tokens=min(limits, default=None))
        history = ModelMessagesTypeAdapter.validate_json(job.conversation or "[]")
        result = await self._converse(job, history)
        job.conversation = result.all_messages_json().decode()
        if result.response.finish_reason == "length":
            raise CutOff("the answer reached the limit on output tokens.", result.output)
        if result.response.finish_reason in ("content_filter", "error"):
            raise CutOff(
                f"the provider stopped it ({result.response.finish_reason}).", result.output
            )
        return result.output

    async def _converse(self, job: Job, history: list[ModelMessage]) -> AgentRunResult[str]:
        try:
            return await self._agent.run(
                job.prompt,
                model=self.metered(job),
                instructions=[self._instructions, job.options.instructions or INSTRUCTIONS],
                message_history=history,
                usage_limits=UsageLimits(request_limit=self._max_rounds),
            )
        except ContextFull:
            if not history:
                raise
            # A worker that keeps its conversation would otherwise fail every job from now on.
            jobs = list(dict.fromkeys(message.run_id for message in history))
            later = jobs[(len(jobs) + 1) // 2 :]
            return await self._converse(job, [m for m in history if m.run_id in later])
        except OutputTokenLimitExceeded:
            raise CutOff("the limit on output tokens came before any answer.") from None
        except UsageLimitExceeded:
            raise CutOff(f"no answer after {self._max_rounds} rounds of tool calls.") from None
        except AgentRunError as error:
            raise JobFailed(f"{self.model}: {error}") from error
