"""The routes that hooks and plugins call."""

import codecs
import json
from contextlib import suppress

import msgspec
from aiohttp import web

from swb.api.server import Agentd
from swb.harnesses.shared.delivery import Delivery
from swb.harnesses.shared.feature import Harnesses
from swb.harnesses.shared.payload import Payload
from swb.protocol.caller import ThinRequest
from swb.protocol.errors import InvalidArgument

_decode = msgspec.json.Decoder(Payload).decode


def install(agentd: Agentd) -> None:
    harnesses, delivery = agentd.node.feature(Harnesses), agentd.node.feature(Delivery)

    async def hook(request: web.Request) -> web.Response:
        thin = ThinRequest.parse(await request.read())
        if len(thin.args) != 2:
            raise InvalidArgument("Give a harness and an event: `swb hook claude SessionStart`.")
        harness, event = thin.args
        answer = await harnesses.hook(harness, event, _payload(thin.stdin or b""), thin.caller)
        return web.Response(body=f"{answer.receipt}\0{answer.output}".encode())

    async def receipt(request: web.Request) -> web.Response:
        for token in ThinRequest.parse(await request.read()).args:
            delivery.confirm(token)
        return web.Response(body=b"")

    agentd.route("POST", "/thin/hook", hook)
    agentd.route("POST", "/thin/receipt", receipt)


def _payload(stdin: bytes) -> Payload:
    stdin = stdin.removeprefix(codecs.BOM_UTF8).strip() or b"{}"
    with suppress(ValueError, RecursionError):
        return _decode(stdin)
    try:
        # JavaScript cuts long text anywhere, and msgspec refuses the half of an emoji that is left.
        mended = json.dumps(json.loads(stdin.decode(errors="replace")), ensure_ascii=False)
        return _decode(mended.encode(errors="replace"))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"The hook's input is not a harness's JSON: {error}.") from None
