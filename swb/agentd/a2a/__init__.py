"""The A2A listener. It is off by default, and has a token of its own that opens nothing else."""

import asyncio
import hmac
import importlib
import logging
import socket

from aiohttp import web
from msgspec import Struct

from swb.api import asgi
from swb.api.server import Agentd, json_response
from swb.machine import state
from swb.mesh import addresses
from swb.protocol import limits
from swb.protocol.errors import SwbError, Unauthorized
from swb.system.extras import needing_extra

log = logging.getLogger("swb")


class A2aSettings(Struct):
    listen: str = "off"
    url: str | None = None  # What the card advertises, if a proxy stands in front.


def install(agentd: Agentd) -> None:
    settings, folder = agentd.settings.section("a2a", A2aSettings), agentd.settings.state_dir
    if settings.listen != "off":
        listener = addresses.listen("SWB_A2A_LISTEN", settings.listen, "", folder / "a2a.port")
        token = state.token(folder, "a2a-token")
        listener.listen()  # Callers queue while the SDK loads.
        agentd.node.spawn(_serve(agentd, listener, token, settings.url))


async def _load(agentd: Agentd, url: str | None) -> asgi.App | SwbError:
    """A missing extra costs the A2A server, and not the host's mail."""
    try:
        with needing_extra("a2a"):
            await asyncio.to_thread(importlib.import_module, "swb.agentd.a2a.tasks")
    except SwbError as error:
        log.error("A2A is not served. %s", error)
        return error
    from swb.agentd.a2a import tasks

    return await tasks.application(agentd, url)


async def _serve(agentd: Agentd, listener: socket.socket, token: str, url: str | None) -> None:
    with listener:
        loaded = await _load(agentd, url)

        async def handle(request: web.Request) -> web.StreamResponse:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            offered = given.strip().encode(errors="replace")
            if scheme.lower() != "bearer" or not hmac.compare_digest(offered, token.encode()):
                refusal = Unauthorized(
                    "Send the header `Authorization: Bearer <token>`. "
                    "The token is the file `a2a-token` in swb's state folder."
                )
                return web.json_response(
                    refusal.as_json(), status=401, headers={"WWW-Authenticate": "Bearer"}
                )
            if isinstance(loaded, SwbError):
                return json_response(loaded.as_json(), 503)
            return await asgi.bridge(loaded, request)

        app = web.Application(client_max_size=limits.REQUEST_BYTES, logger=log)
        app.router.add_route("*", "/{path:.*}", handle)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.25
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            await asyncio.Future()
        finally:
            await runner.cleanup()
