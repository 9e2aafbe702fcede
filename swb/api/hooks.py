"""The routes that hooks and plugins call."""

import codecs
import json
from contextlib import suppress

import msgspec
from aiohttp import web

from swb import harnesses
from swb.api.server import Agentd
from swb.harnesses.shared.delivery import Delivery
from swb.harnesses.shared.feature import Harnesses, HookAnswer
from swb.harnesses.shared.payload import Payload
from swb.protocol.caller import Caller, ThinRequest
from swb.protocol.errors import InvalidArgument


def install(agentd: Agentd) -> None:
    hooks, delivery = agentd.node.feature(Harnesses), agentd.node.feature(Delivery)

    async def hook(request: web.Request) -> web.Response:
        thin = ThinRequest.parse(await request.read())
        if len(thin.args) != 2:
            raise InvalidArgument("Give a harness and an event: `swb hook claude SessionStart`.")
        answer = await answer_hook(
            hooks, thin.args[0], thin.args[1], thin.stdin or b"", thin.caller
        )
        return web.Response(body=f"{answer.receipt}\0{answer.output}".encode())

    async def receipt(request: web.Request) -> web.Response:
        for token in ThinRequest.parse(await request.read()).args:
            delivery.confirm(token)
        return web.Response(body=b"")

    agentd.route("POST", "/thin/hook", hook)
    agentd.route("POST", "/thin/receipt", receipt)


async def answer_hook(
    hooks: Harnesses, name: str, event: str, stdin: bytes, caller: Caller
) -> HookAnswer:
    importers = (each for each in harnesses.known().values() if name in each.imports_from)
    if any(each.is_running_hook(caller, stdin) for each in importers):
        return HookAnswer()  # Its own hooks do the work, under its own name.
    harness = harnesses.named(name)
    payload = _payload(stdin, harness.payload_type)
    if (translated := harness.translate(event, payload, caller)) is None:
        return HookAnswer()
    return await hooks.hook(name, translated, payload, caller)


def _payload(stdin: bytes, kind: type[Payload]) -> Payload:
    stdin = stdin.removeprefix(codecs.BOM_UTF8).strip() or b"{}"
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(stdin, type=kind)
    try:
        # JavaScript cuts long text anywhere, and msgspec refuses the half of an emoji that is left.
        mended = json.dumps(json.loads(stdin.decode(errors="replace")), ensure_ascii=False)
        return msgspec.json.decode(mended.encode(errors="replace"), type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"The hook's input is not a harness's JSON: {error}.") from None
