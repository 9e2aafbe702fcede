"""JSON-RPC 2.0 on standard input and output, as MCP narrows it.

Ids are strings or integers, and `params` is an object. Requests may be answered in any order, from
any thread.
"""

import json
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Json = dict[str, Any]

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603


class _Line:
    """The answers owed for one line of input. A batch's go out together, as an array."""

    def __init__(self, size: int, *, is_batch: bool) -> None:
        self.left = size
        self.is_batch = is_batch
        self.answers: list[Json] = []


class Server:
    def __init__(
        self,
        on_request: "Callable[[object, str, Json], None]",
        on_notification: "Callable[[str, Json], None]",
    ) -> None:
        self._on_request = on_request
        self._on_notification = on_notification
        self._lock = threading.RLock()
        self._unanswered: dict[object, _Line] = {}

    def receive(self, text: bytes) -> None:
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            self._write(_error(None, PARSE_ERROR, "Send one JSON-RPC message on each line."))
            return
        # An empty array is one invalid request.
        messages = parsed if isinstance(parsed, list) and parsed else [parsed]
        line = _Line(len(messages), is_batch=messages is parsed)
        for message in messages:
            self._receive(message if isinstance(message, dict) else {}, line)

    def _receive(self, message: "Json", line: _Line) -> None:
        method, params = message.get("method"), message.get("params")
        params = {} if params is None else params
        call_id = message["id"] if is_id(message.get("id")) else None
        if method is None and ("result" in message or "error" in message):
            self._settle(line, None)  # A response, though this server asks nothing.
        elif not isinstance(method, str) or message.get("jsonrpc", "2.0") != "2.0":
            self._settle(line, _error(call_id, INVALID_REQUEST, "That is no JSON-RPC 2.0 request."))
        elif call_id is None and ("id" not in message or method.startswith("notifications/")):
            if isinstance(params, dict):
                self._on_notification(method, params)
            self._settle(line, None)
        elif call_id is None or call_id in self._unanswered:
            problem = "`id` must be a string or an integer that no other request has."
            self._settle(line, _error(call_id, INVALID_REQUEST, problem))
        elif not isinstance(params, dict):
            code = INVALID_PARAMS if isinstance(params, list) else INVALID_REQUEST
            self._settle(line, _error(call_id, code, "`params` must be an object."))
        else:
            self._unanswered[call_id] = line
            self._on_request(call_id, method, params)

    def answer(self, call_id: object, result: "Json") -> None:
        self._finish(call_id, {"jsonrpc": "2.0", "id": call_id, "result": result})

    def fail(self, call_id: object, code: int, message: str) -> None:
        self._finish(call_id, _error(call_id, code, message))

    def abandon(self, call_id: object) -> None:
        """A cancelled request gets no answer."""
        self._finish(call_id, None)

    def notify(self, message: "Json") -> None:
        self._write({"jsonrpc": "2.0", **message})

    def owes_answers(self) -> bool:
        with self._lock:
            return bool(self._unanswered)

    def _finish(self, call_id: object, answer: "Json | None") -> None:
        with self._lock:
            if line := self._unanswered.pop(call_id, None):
                self._settle(line, answer)

    def _settle(self, line: _Line, answer: "Json | None") -> None:
        with self._lock:
            line.left -= 1
            if answer:
                line.answers.append(answer)
            if line.answers and not line.left:
                self._write(line.answers if line.is_batch else line.answers[0])

    def _write(self, message: object) -> None:
        with self._lock:
            sys.stdout.buffer.write(json.dumps(message).encode() + b"\n")
            sys.stdout.buffer.flush()


def is_id(value: object) -> bool:
    return type(value) in (str, int)


def _error(call_id: object, code: int, message: str) -> "Json":
    return {"jsonrpc": "2.0", "id": call_id, "error": {"code": code, "message": message}}
