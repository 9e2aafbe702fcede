"""Calls a self-hosted Ollama in a way that never cuts a prompt.

Its OpenAI-compatible API drops whatever passes its context, which may be 4,096 tokens, and says
nothing. Only its own API can refuse to, or ask for a larger context. pydantic-ai speaks only the
first, so this client translates.
"""

import json
import math
import re
from typing import Any

import httpx2

Json = dict[str, Any]

OLDEST_VERSION = (0, 12, 6)
"""Earlier ones ignore `truncate` and `shift`."""
ANSWER_TOKENS = 4096
"""The room that a larger context leaves after the prompt, at least."""
_USUAL_BYTES_PER_TOKEN = 4
_OVERFLOW = re.compile(r"(exceeds|longer than) .*context")


class OllamaClient(httpx2.AsyncClient):
    """Takes requests for `/v1/chat/completions`, and makes them of `/api/chat`."""

    def __init__(self) -> None:
        super().__init__(timeout=None)  # The worker times each call.
        self._is_recent = False
        # Ollama's own setting until that proves too small. It never shrinks, since each change
        # reloads the model.
        self._context_tokens = 0

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        response = await self._check_version(request) or await self._chat(request)
        response.request = request
        return response

    async def _ask(self, like: httpx2.Request, name: str, body: Json | None) -> httpx2.Response:
        url = re.sub(r"(/v1)?/chat/completions$", f"/api/{name}", str(like.url))
        headers = {"Authorization": like.headers["Authorization"]}
        request = self.build_request("POST" if body else "GET", url, headers=headers, json=body)
        return await super().send(request)

    async def _check_version(self, request: httpx2.Request) -> httpx2.Response | None:
        if self._is_recent:
            return None
        response = await self._ask(request, "version", None)
        if response.status_code == 404:
            return _refusal("This address lacks Ollama's own API. Use openai-chat:NAME with it.")
        if response.is_error:
            return response
        version = tuple(map(int, re.findall(r"\d+", response.json()["version"])[:3]))
        if (0, 0, 0) < version < OLDEST_VERSION:  # A build from source calls itself 0.0.0.
            oldest = ".".join(map(str, OLDEST_VERSION))
            return _refusal(f"It would cut a long prompt in silence. Upgrade Ollama to {oldest}.")
        self._is_recent = True
        return None

    async def _chat(self, request: httpx2.Request) -> httpx2.Response:
        body, size = _native_request(json.loads(request.content)), len(request.content)
        options = body["options"]
        context, tries = self._context_tokens, []
        while True:
            if context:
                options["num_ctx"] = context
            response = await self._ask(request, "chat", body)
            if response.is_error:
                if not _OVERFLOW.search(response.text):
                    return response
                # No token is shorter than a byte, so Ollama has held it to the model's own limit.
                if context > size:
                    return _refusal(
                        "The prompt is longer than this model's context. Shorten it, lower the "
                        "task's `dependency_bytes`, or use another model.",
                        "context_length_exceeded",
                    )
                context = _rounded(max(2 * context, size // _USUAL_BYTES_PER_TOKEN + ANSWER_TOKENS))
                continue
            self._context_tokens = max(self._context_tokens, context)
            answer = response.json()
            used = (answer.get("prompt_eval_count", 0), answer.get("eval_count", 0))
            tries.append(used)
            if "num_predict" in options:
                # The limit may be all that a budget pays for, so both tries must fit in it.
                options["num_predict"] -= sum(used)
            could_say_more = options.get("num_predict", math.inf) > used[1]
            # One more try only, for a model may ramble on to the end of any context.
            if answer.get("done_reason") != "length" or not could_say_more or len(tries) > 1:
                return httpx2.Response(200, json=_completion(answer, tries))
            context = _rounded(max(context, 4 * sum(used), ANSWER_TOKENS))


def _rounded(tokens: int) -> int:
    """Up to a power of two, so that few sizes are ever loaded."""
    return 1 << (tokens - 1).bit_length()


def _refusal(message: str, code: str | None = None) -> httpx2.Response:
    return httpx2.Response(400, json={"error": {"message": message, "code": code}})


def _native_request(body: Json) -> Json:
    messages = []
    tool_names: dict[str, str] = {}  # By call id.
    for each in body["messages"]:
        message = {"role": each["role"], "content": each.get("content") or ""}
        if isinstance(parts := message["content"], list):
            message["content"] = "\n".join(part["text"] for part in parts if "text" in part)
            urls = [part["image_url"]["url"] for part in parts if "image_url" in part]
            message["images"] = [url.partition(";base64,")[2] for url in urls]
        if thinking := each.get("reasoning"):
            message["thinking"] = thinking
        for call in each.get("tool_calls") or ():
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            tool_names[call["id"]] = name
            native = {"id": call["id"], "function": {"name": name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(native)
        if call_id := each.get("tool_call_id"):
            message |= {"tool_call_id": call_id, "tool_name": tool_names.get(call_id, "")}
        messages.append(message)
    return {
        "model": body["model"],
        "messages": messages,
        "tools": body.get("tools", []),
        "options": {"num_predict": body["max_tokens"]} if body.get("max_tokens") else {},
        "stream": False,
        "truncate": False,  # Or it drops the start of a long prompt.
        "shift": False,  # Or it drops that when a long answer fills the context.
    }


def _completion(answer: Json, tries: list[tuple[int, int]]) -> Json:
    said = answer["message"]
    calls = [
        {
            "id": call.get("id", ""),
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
        }
        for call in said.get("tool_calls") or ()
    ]
    message = {"role": "assistant", "content": said["content"], "reasoning": said.get("thinking")}
    cut_off = answer.get("done_reason") == "length"
    reason = "length" if cut_off else "tool_calls" if calls else "stop"
    tokens_in, tokens_out = map(sum, zip(*tries, strict=True))
    usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out}
    return {
        "id": "ollama",
        "object": "chat.completion",
        "created": 0,
        "model": answer["model"],
        "choices": [
            {"index": 0, "finish_reason": reason, "message": message | {"tool_calls": calls}}
        ],
        "usage": usage | {"total_tokens": tokens_in + tokens_out},
    }
