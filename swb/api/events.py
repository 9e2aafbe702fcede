"""`GET /v1/events`: the log as server-sent events, resumable by their ids."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import web

from swb.api.server import Agentd
from swb.log.store import Log
from swb.node import Event, Node, Origin
from swb.protocol.envelope import time_at
from swb.protocol.errors import InvalidArgument

PAGE = 100
KEEP_ALIVE_S = 15


def install(agentd: Agentd) -> None:
    node = agentd.node

    async def events(request: web.Request) -> web.StreamResponse:
        after = _resume_point(request, node.log)
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"}
        )
        await response.prepare(request)
        with suppress(ConnectionError):
            await response.write(b"retry: 1000\nid: %d\n\n" % after)
            await _stream(node, response, after)
        return response

    agentd.route("GET", "/v1/events", events)


def _resume_point(request: web.Request, log: Log) -> int:
    given = request.headers.get("Last-Event-ID") or request.query.get("after")
    if given is None:
        return log.newest_id()
    if not (given.isascii() and given.isdigit() and len(given) < 16):
        raise InvalidArgument("`after` and Last-Event-ID take the id of an event, or 0 for all.")
    return log.valid_cursor(int(given))


async def _stream(node: Node, response: web.StreamResponse, after: int) -> None:
    seen = (node.routes, dict(node.presences))

    def has_news() -> bool:
        return bool(node.log.events_after(after, 1)) or seen != (node.routes, node.presences)

    while True:
        if not await node.wait_for(["log", "routes", "presence"], has_news, KEEP_ALIVE_S):
            await response.write(b":\n\n")
        if page := node.log.events_after(after, PAGE):
            after = page[-1][1].local_id
            await response.write(b"".join(_encode(node, *entry) for entry in page))
        if seen != (node.routes, node.presences):
            seen = (node.routes, dict(node.presences))
            # Presence isn't logged, so it has no id: it only says to read `peers` or `hosts` again.
            await response.write(b'data: {"kind":"presence"}\n\n')
        await asyncio.sleep(0)


def _encode(node: Node, event: Event, origin: Origin) -> bytes:
    change = {
        "id": origin.local_id,
        "kind": event.kind(),
        "host": node.members.name(origin.host),
        "at": time_at(origin.wall_ms),
        "topic": event.topic,
        "event": event,
    }
    return b"id: %d\ndata: %s\n\n" % (origin.local_id, msgspec.json.encode(change))
