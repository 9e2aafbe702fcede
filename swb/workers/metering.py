"""Calls to a model that wait out busy providers, fall back, and stay inside a job's budget.

A budget is kept by bounding each call before it is made: the input is counted at its worst, and
the output limit is lowered to what the rest can pay for.
"""

import asyncio
import json
import logging
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pydantic_ai
from pydantic_ai import exceptions
from pydantic_ai.messages import ModelMessage, ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from swb.protocol.errors import InvalidArgument
from swb.protocol.usage import total_tokens, total_usd
from swb.workers.backend import CostLimit, CutOff, Job, JobFailed, Price, Unavailable, Usage
from swb.workers.prices import overridden_price, published_price

log = logging.getLogger(__name__)

# Its first run would print a banner and start a daily request to its makers.
pydantic_ai.BANNER_ENABLED = False

KEY_VARIABLE = "SWB_MODEL_KEY"
MIN_OUTPUT_TOKENS = 16
"""OpenAI refuses a lower limit."""
BUDGETED_OUTPUT_TOKENS = 16_384
"""The output limit under a budget that names none: more would be refused by some models."""
TOOL_PREAMBLE_TOKENS = 600
"""Providers add instructions of their own to a request that has tools."""
_GAVE_UP_WAITING = (408, 502, 504, 520, 524)
"""With these a gateway says that it lost the model's answer, and not that there was none."""


class ContextFull(JobFailed):
    """The request is longer than the model can read."""


@dataclass(frozen=True)
class RetryPolicy:
    """How long a call may take, and how often a busy provider is tried again."""

    timeout_s: float = 600
    retries: int = 4
    first_wait_s: float = 1
    longest_wait_s: float = 60

    def backoff_s(self, retry: int) -> float:
        wait_s = min(self.first_wait_s * 2.0 ** (retry - 1), self.longest_wait_s)
        # Jitter keeps calls that were refused together from coming back together.
        return wait_s * random.uniform(0.5, 1)


def is_ollama_cloud(url: str) -> bool:
    return urlsplit(url).hostname == "ollama.com"


def _provider(name: str, model: str, base_url: str | None) -> Provider[Any]:
    # A vendor's own key goes only to that vendor's address, so another URL gets SWB_MODEL_KEY.
    key = (base_url and os.environ.get(KEY_VARIABLE)) or "no-key"
    if name == "ollama":
        from pydantic_ai.providers.ollama import OllamaProvider

        from swb.workers.ollama import OllamaClient

        url = base_url or os.environ.get("OLLAMA_BASE_URL") or "http://localhost:11434/v1"
        if is_ollama_cloud(url):
            return OllamaProvider(url)  # It reads OLLAMA_API_KEY.
        # A hosted model always has its whole context.
        client = None if model.endswith("cloud") else OllamaClient()
        return OllamaProvider(url, api_key=key, http_client=client)
    if base_url is None:
        return infer_provider(name)
    provider_class: Any = infer_provider_class(name)
    try:
        provider: Provider[Any] = provider_class(base_url=base_url, api_key=key)
    except TypeError:
        raise exceptions.UserError(
            f"{name} has a fixed address; use openai-chat:NAME with this URL"
        ) from None
    return provider


def connect(model: str, base_url: str | None = None) -> Model:
    """The client for `PROVIDER:NAME`, with its key from the provider's usual variable."""
    if ":" not in model:
        raise InvalidArgument(
            f"Write the model {model!r} as PROVIDER:NAME, such as ollama:qwen3:8b."
        )
    try:
        return infer_model(model, lambda provider: _provider(provider, model, base_url))
    except (exceptions.UserError, ValueError, ImportError) as error:
        # The rest of pydantic-ai's advice is for those who program against it.
        problem = str(error).partition(" or pass it via")[0].rstrip(".")
        raise InvalidArgument(f"Can't use the model {model!r}: {problem}.") from None


def _input_tokens_at_most(messages: list[ModelMessage], request: ModelRequestParameters) -> int:
    """What an earlier call measured, and a token for each byte since: no token is shorter."""
    for index in reversed(range(len(messages))):
        message = messages[index]
        if isinstance(message, ModelResponse) and message.usage.input_tokens:
            newer = ModelMessagesTypeAdapter.dump_json(messages[index + 1 :], exclude_none=True)
            return message.usage.total_tokens + len(newer)
    tools = [
        (tool.name, tool.description, tool.parameters_json_schema)
        for tool in (*request.function_tools, *request.output_tools)
    ]
    tool_tokens = len(json.dumps(tools)) + TOOL_PREAMBLE_TOKENS if tools else 0
    return len(ModelMessagesTypeAdapter.dump_json(messages, exclude_none=True)) + tool_tokens


def _is_busy(error: exceptions.ModelAPIError) -> bool:
    if isinstance(error, exceptions.ModelHTTPError):
        return error.status_code in (408, 429) or error.status_code >= 500
    return isinstance(error, exceptions.ModelConnectionError)


def _may_be_billed(error: BaseException) -> bool:
    """False only if the call was never sent, or the provider itself turned it down."""
    if isinstance(error, exceptions.ModelHTTPError):
        return error.in_stream or error.status_code in _GAVE_UP_WAITING
    if isinstance(error, exceptions.ModelConnectionError):
        return error.phase not in ("pool", "connect")
    return not isinstance(error, exceptions.UserError)


class MeteredModel(WrapperModel):
    """The model for one job: the first of `models` that answers, charged to `job.usage`.

    It raises `CutOff` when the budget can't pay for a call, `Unavailable` when every model stays
    busy or refuses the worker's key, and `JobFailed` otherwise. Streaming is not metered.
    """

    def __init__(self, models: Sequence[tuple[str, Model]], job: Job, policy: RetryPolicy) -> None:
        super().__init__(models[0][1])
        self._models = models
        self._job = job
        self._policy = policy

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        errors: dict[str, exceptions.ModelAPIError] = {}
        candidates = self._models
        for retry in range(self._policy.retries + 1):
            if retry:
                asked_s = min(errors[name].retry_after or 0 for name, _ in candidates)
                if asked_s > self._policy.longest_wait_s:
                    break
                await asyncio.sleep(max(asked_s, self._policy.backoff_s(retry)))
            for name, model in candidates:
                try:
                    return await self._call(
                        name, model, messages, model_settings or {}, model_request_parameters
                    )
                except exceptions.ModelAPIError as error:
                    log.warning("%s: %s", name, error)
                    errors[name] = error
            candidates = [(name, model) for name, model in candidates if _retriable(errors[name])]
            if not candidates:
                break
        reason = "; ".join(f"{name}: {error}" for name, error in errors.items())
        if any(
            isinstance(error, exceptions.ModelContextWindowExceededError)
            for error in errors.values()
        ):
            raise ContextFull(reason)
        if any(map(_another_worker_may_succeed, errors.values())):
            raise Unavailable(reason)
        raise JobFailed(reason)

    async def _call(
        self,
        name: str,
        model: Model,
        messages: list[ModelMessage],
        settings: ModelSettings,
        request: ModelRequestParameters,
    ) -> ModelResponse:
        options = self._job.options
        settings = {**settings, "max_retries": 0}
        output_tokens = options.max_output_tokens or settings.get("max_tokens")
        # A call that is never answered may still be billed, so a budget counts it at its worst.
        unmeasured = Usage(name)
        wanted_tokens = output_tokens or BUDGETED_OUTPUT_TOKENS
        if options.max_cost_usd is not None or options.max_tokens is not None:
            unmeasured = self._worst_case(
                name,
                _input_tokens_at_most(messages, request),
                wanted_tokens,
            )
            output_tokens = unmeasured.output_tokens
        if output_tokens:
            settings["max_tokens"] = output_tokens
        try:
            async with asyncio.timeout(self._policy.timeout_s):
                response = await model.request(messages, settings, request)
        except (Exception, asyncio.CancelledError) as error:
            if _may_be_billed(error):
                self._job.usage.append(unmeasured)
            if isinstance(error, TimeoutError | exceptions.ModelTimeoutError):
                raise _TimedOut(name, f"no answer in {self._policy.timeout_s:g} s") from None
            raise
        # No prompt is free, so a count of zero means that the provider did not count.
        measured = response.usage.input_tokens and not response.usage.unmeasured_requests
        self._job.usage.append(self._measure(name, response) if measured else unmeasured)
        was_lowered = unmeasured.cost_usd and unmeasured.output_tokens < wanted_tokens
        if was_lowered and response.finish_reason == "length":
            why = "the answer reached the limit on output tokens that its budget allowed."
            raise CostLimit(why, response.text or "")
        return response

    def _worst_case(self, name: str, input_tokens: int, output_tokens: int) -> Usage:
        """The largest call that the rest of the budget pays for."""
        job, options = self._job, self._job.options
        price = overridden_price(name, options.prices) or published_price(name, input_tokens)
        if options.max_tokens is not None:
            tokens_left = options.max_tokens - total_tokens(job.usage) - input_tokens
            output_tokens = min(output_tokens, tokens_left)
            if output_tokens < MIN_OUTPUT_TOKENS:
                raise CutOff(f"another call could pass the limit of {options.max_tokens} tokens.")
        if options.max_cost_usd is not None and price is not None:
            dollars_left = options.max_cost_usd - total_usd(job.usage) - price.of(input_tokens, 0)
            if dollars_left < price.of(0, MIN_OUTPUT_TOKENS):
                raise CostLimit(f"another call could pass the limit of ${options.max_cost_usd:g}.")
            if price.output:
                output_tokens = min(output_tokens, int(dollars_left / price.of(0, 1)))
        return _priced(name, input_tokens, output_tokens, price)

    def _measure(self, name: str, response: ModelResponse) -> Usage:
        used = response.usage
        price = overridden_price(name, self._job.options.prices)
        if price is None and published_price(name):
            try:
                # Unlike `Price`, this knows the discount for cached input. Setting it on the
                # response saves pydantic-ai from working it out again.
                used.cost = used.cost or response.cost().total_price
                return Usage(name, used.input_tokens, used.output_tokens, float(used.cost))
            except LookupError:
                price = published_price(name, used.input_tokens)
        return _priced(name, used.input_tokens, used.output_tokens, price)


class _TimedOut(exceptions.ModelAPIError):
    """A timeout. It is not retried: a job that is too slow would be paid for again and again."""


def _priced(name: str, input_tokens: int, output_tokens: int, price: Price | None) -> Usage:
    cost_usd = price.of(input_tokens, output_tokens) if price else None
    return Usage(name, input_tokens, output_tokens, cost_usd)


def _retriable(error: exceptions.ModelAPIError) -> bool:
    return _is_busy(error) and not isinstance(error, exceptions.ModelQuotaExceededError)


def _another_worker_may_succeed(error: exceptions.ModelAPIError) -> bool:
    return _is_busy(error) or isinstance(
        error, exceptions.ModelAuthenticationError | exceptions.ModelQuotaExceededError
    )
