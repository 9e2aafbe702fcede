"""The A2A listener. It is off by default, and has a token of its own that opens nothing else."""

import asyncio
import importlib
import logging
import socket

from aiohttp import web
from msgspec import Struct

from swb.api import asgi
from swb.api.server import Agentd, has_bearer_token, json_response, running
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
    """Gives the error if the `a2a` extra is missing, so that the rest of agentd still runs."""
    try:
        with needing_extra("a2a"):
            tasks = await asyncio.to_thread(importlib.import_module, "swb.agentd.a2a.tasks")
    except SwbError as error:
        log.error("A2A is not served. %s", error)
        return error
    app: asgi.App = await tasks.application(agentd, url)
    return app


async def _serve(agentd: Agentd, listener: socket.socket, token: str, url: str | None) -> None:
    with listener:
        loaded = await _load(agentd, url)

        async def handle(request: web.Request) -> web.StreamResponse:
            if not has_bearer_token(request, token):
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
        async with running(app) as runner:
            await web.SockSite(runner, listener).start()
            await asyncio.Future()
