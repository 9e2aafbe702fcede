"""A scriptable stand-in for five model APIs, served on one loopback port.

    with MockModels() as models:
        models.script(Reply(calls=[Call("Bash", {"command": "ls"})]), Reply("done"))
        ...  # point a client at models.url (Anthropic, Gemini) or models.url + "/v1" (OpenAI)
        request = models.wait_for("some text")

It speaks Anthropic Messages, OpenAI Responses, OpenAI Chat Completions and Gemini, streamed or
not, and Ollama's own API. Replies come from the script, then from `respond`, or else are "ok".
A conversation that a strict provider would refuse gets a 400, and the reason goes in `refused`.
"""

import itertools
import json
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.provider_rules import objection

_serial = itertools.count(1)


@dataclass
class Call:
    """A tool call. A string for `arguments` makes a free-form call (Codex's apply_patch)."""

    name: str
    arguments: dict | str = field(default_factory=dict)
    namespace: str | None = None
    id: str = field(default_factory=lambda: f"call_{next(_serial):06}")


@dataclass
class Reply:
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    input_tokens: int = 10
    output_tokens: int = 5
    cut_off: bool = False  # The model ran out of output tokens.
    hold: threading.Event | None = None  # The answer waits until this is set.


@dataclass
class Failure:
    """An HTTP error. Status 0 hangs up without an answer."""

    status: int = 500
    message: str = "mock failure"
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    api: str  # anthropic, responses, chat, gemini or ollama
    path: str
    headers: dict
    body: dict
    at: float = field(default_factory=time.monotonic)

    @property
    def model(self):
        return self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0]

    @property
    def messages(self):
        return self.body.get("messages") or self.body.get("input") or self.body.get("contents", [])

    @property
    def text(self):
        """Every string that the model is shown, tool definitions apart."""
        shown = {key: value for key, value in self.body.items() if key != "tools"}
        return "\n".join(strings(shown))

    @property
    def tools(self):
        """The names of the tools on offer, with those inside a namespace."""
        names = []
        for tool in self.body.get("tools") or []:
            members = tool.get("functionDeclarations") or tool.get("tools") or [tool]
            names += [member.get("function", member).get("name") for member in members]
        return [name for name in names if name]


def strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings(item)


class MockModels:
    """`listener` is a listening socket to serve on, such as one from another network namespace.

    `is_aside` picks out requests, such as a harness's request for a title, that get "ok" and
    neither use up the script nor appear in `requests`.
    """

    def __init__(self, respond=None, *, listener=None, is_aside=None):
        self.respond = respond or (lambda request: Reply("ok"))
        self.is_aside = is_aside or (lambda request: False)
        self.requests = []
        self.refused = []
        self.ollama_version = "0.24.0"
        self._script = deque()
        self._arrived = threading.Condition()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.models = self
        if listener:
            self._server.socket.close()
            self._server.socket = listener
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def script(self, *steps):
        """Queue answers: each a Reply, a Failure, or a function from the Request to one."""
        self._script.extend(steps)

    def wait_for(self, wanted, timeout=60):
        """The first request that holds the text `wanted`, or that the function `wanted` accepts."""
        accepts = wanted if callable(wanted) else lambda request: wanted in request.text
        with self._arrived:
            found = self._arrived.wait_for(
                lambda: next(filter(accepts, self.requests), None), timeout
            )
        refusals = "".join(f"\nRefused: {reason}" for reason in self.refused)
        assert found, f"none of {len(self.requests)} model requests matched {wanted!r}{refusals}"
        return found

    def answer(self, request):
        if reason := objection(request.api, request.body):
            self.refused.append(reason)
            return Failure(400, reason)
        if self.is_aside(request):
            return Reply("ok")
        with self._arrived:
            step = self._script.popleft() if self._script else self.respond
            self.requests.append(request)
            self._arrived.notify_all()
        return step(request) if callable(step) else step


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            self.close_connection = True  # Clients are killed mid-request all the time.

    def do_GET(self):
        if self.path == "/api/version":
            return self.send(200, {"version": self.server.models.ollama_version})
        return self.send(404, {"error": {"message": "the mock serves model requests only"}})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        path = self.path.partition("?")[0]
        if path.endswith(("/count_tokens", ":countTokens")):
            return self.send(200, {"input_tokens": 10, "totalTokens": 10})
        api = next((api for end, api in ENDPOINTS.items() if path.endswith(end)), None)
        if api is None:
            return self.do_GET()
        request = Request(api, path, {k.lower(): v for k, v in self.headers.items()}, body)
        reply = self.server.models.answer(request)
        if isinstance(reply, Failure):
            return self.fail(reply)
        if reply.hold:
            reply.hold.wait(120)
        whole, events = FORMATS[api](reply, request.model)
        if body.get("stream") or path.endswith(":streamGenerateContent"):
            return self.send(200, "".join(map(_server_sent, events)))
        return self.send(200, whole)

    def fail(self, failure):
        if failure.status == 0:
            self.close_connection = True
            return
        kinds = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(failure.status, "api_error")
        error = {"type": kind, "code": failure.status, "message": failure.message}
        self.send(failure.status, {"type": "error", "error": error}, failure.headers)

    def send(self, status, content, headers=None):
        streamed = isinstance(content, str)
        data = (content if streamed else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.send_header("Content-Length", str(len(data)))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)


def _server_sent(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


# Each format gives the whole answer and the same answer as a stream of events.


def _anthropic(reply, model):
    blocks = [{"type": "text", "text": reply.text}] if reply.text else []
    blocks += [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in reply.calls
    ]
    reason = "max_tokens" if reply.cut_off else "tool_use" if reply.calls else "end_turn"
    stop = {"stop_reason": reason, "stop_sequence": None}
    usage = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
    head = {"id": f"msg_{next(_serial)}", "type": "message", "role": "assistant", "model": model}
    opening = {**head, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 0}}
    events = [{"type": "message_start", "message": opening}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty = {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events += [
            {"type": "content_block_start", "index": index, "content_block": block | empty},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return {**head, "content": blocks, **stop, "usage": usage}, events


def _responses_call(call):
    item = {"id": f"fc_{call.id}", "call_id": call.id, "name": call.name, "status": "completed"}
    if call.namespace:
        item["namespace"] = call.namespace
    if isinstance(call.arguments, str):
        return {**item, "type": "custom_tool_call", "input": call.arguments}
    return {**item, "type": "function_call", "arguments": json.dumps(call.arguments)}


def _responses(reply, model):
    items = [_responses_call(call) for call in reply.calls]
    if reply.text:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        message = {"type": "message", "id": f"msg_{next(_serial)}", "role": "assistant"}
        items.insert(0, {**message, "status": "completed", "content": content})
    head = {"id": f"resp_{next(_serial)}", "object": "response", "created_at": 1, "model": model}
    usage = {
        "input_tokens": reply.input_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": reply.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }
    whole = {**head, "status": "completed", "output": items, "usage": usage}
    if reply.cut_off:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    events = [{"type": "response.created", "response": {**head, "output": []}}]
    for index, item in enumerate(items):
        place = {"output_index": index}
        if item["type"] == "message":
            text = {"item_id": item["id"], "content_index": 0, "delta": reply.text}
            events += [
                {"type": "response.output_item.added", **place, "item": {**item, "content": []}},
                {"type": "response.output_text.delta", **place, **text},
            ]
        else:
            events.append({"type": "response.output_item.added", **place, "item": item})
        events.append({"type": "response.output_item.done", **place, "item": item})
    return whole, [*events, {"type": f"response.{whole['status']}", "response": whole}]


def _chat(reply, model):
    message = {"role": "assistant", "content": reply.text or None}
    if reply.calls:
        message["tool_calls"] = [
            {
                "index": index,
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for index, call in enumerate(reply.calls)
        ]
    reason = "length" if reply.cut_off else "tool_calls" if reply.calls else "stop"
    finish = {"index": 0, "finish_reason": reason}
    usage = {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }
    head = {"id": f"chatcmpl-{next(_serial)}", "created": 1, "model": model}
    whole = {**head, "object": "chat.completion", "choices": [{**finish, "message": message}]}
    chunk = {**head, "object": "chat.completion.chunk"}
    return {**whole, "usage": usage}, [
        {**chunk, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**chunk, "choices": [{**finish, "delta": {}}], "usage": usage},
        "[DONE]",
    ]


def _gemini(reply, model):
    parts = [{"text": reply.text}] if reply.text else []
    parts += [{"functionCall": {"name": call.name, "args": call.arguments}} for call in reply.calls]
    reason = "MAX_TOKENS" if reply.cut_off else "STOP"
    whole = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": reason}],
        "modelVersion": model,
        "usageMetadata": {
            "promptTokenCount": reply.input_tokens,
            "candidatesTokenCount": reply.output_tokens,
            "totalTokenCount": reply.input_tokens + reply.output_tokens,
        },
    }
    return whole, [whole]


def _ollama(reply, model):
    calls = [
        {"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in reply.calls
    ]
    return {
        "model": model,
        "message": {"role": "assistant", "content": reply.text, "tool_calls": calls},
        "done": True,
        "done_reason": "length" if reply.cut_off else "stop",
        "prompt_eval_count": reply.input_tokens,
        "eval_count": reply.output_tokens,
    }, []


ENDPOINTS = {
    "/api/chat": "ollama",
    "/messages": "anthropic",
    "/responses": "responses",
    "/chat/completions": "chat",
    ":generateContent": "gemini",
    ":streamGenerateContent": "gemini",
}
FORMATS = {
    "anthropic": _anthropic,
    "responses": _responses,
    "chat": _chat,
    "gemini": _gemini,
    "ollama": _ollama,
}
