"""The routes that hooks and `swb channel` call."""

from aiohttp import web
from msgspec import json

from swb.agentd.server import Agentd
from swb.harnesses.feature import Harnesses
from swb.protocol.caller import ThinRequest


def install(agentd: Agentd) -> None:
    async def hook(request: web.Request) -> web.Response:
        thin = ThinRequest.parse(await request.read())
        harness, event = thin.args
        if event == "SessionStart":
            session_id = json.decode(thin.stdin or b"")["session_id"]
            await agentd.node.feature(Harnesses).register(thin.caller, harness, session_id)
        return web.Response()

    agentd.route("POST", "/thin/hook", hook)
