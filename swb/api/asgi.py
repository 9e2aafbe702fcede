"""Serves an ASGI app from an aiohttp route."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from aiohttp import web

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


async def bridge(app: App, request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse()

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start":
            response.set_status(message["status"])
            for name, value in message.get("headers", []):
                response.headers.add(name.decode("latin-1"), value.decode("latin-1"))
            await response.prepare(request)
        elif body := message.get("body"):
            await response.write(body)

    await _run(app, request, await request.read(), send)
    return response


async def call(app: App, request: web.Request, body: bytes) -> tuple[int, bytes]:
    """The status and the body with which the app answers `request`, if given another body."""
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    await _run(app, request, body, send)
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent)


async def _run(app: App, request: web.Request, body: bytes, send: Send) -> None:
    unread = [body]

    async def receive() -> Message:
        if not unread:
            # Apps wait here for a disconnect, which aiohttp reports by cancelling the handler.
            await asyncio.Future()
        return {"type": "http.request", "body": unread.pop(), "more_body": False}

    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": request.path,
        "root_path": "",
        "aiohttp.request": request,
        "query_string": request.rel_url.raw_query_string.encode(),
        "headers": [(name.lower(), value) for name, value in request.raw_headers],
    }
    await app(scope, receive, send)
