"""agentd's half of `swb run`. It speaks a WebSocket to `swb/thin/run.py`, which has the format."""

import asyncio
from contextlib import suppress

from aiohttp import WSMsgType, web

from swb.api.server import Agentd
from swb.features.runs import Call, Runs
from swb.harnesses.shared.identity import Identity, is_contained
from swb.protocol.caller import ThinRequest
from swb.protocol.errors import Forbidden, InvalidArgument
from swb.protocol.framing import defuse
from swb.protocol.text import printable
from swb.thin import run as thin

# While its input waits unread, only a failed write shows that the client has died.
PING_EVERY_S = 1


class _Client:
    """The console of a run. Once the client has gone, its output is dropped."""

    def __init__(self, socket: web.WebSocketResponse) -> None:
        self._socket = socket

    async def read(self) -> bytes:
        message = await self._socket.receive()
        if message.type != WSMsgType.BINARY:
            await asyncio.Future()  # Input that was cut short must not pass for the whole.
        return bytes(message.data)

    async def write(self, data: bytes, *, is_error: bool) -> None:
        await self.send(thin.ERRORS if is_error else thin.OUTPUT, data)

    async def say(self, text: str, *, is_passing: bool = False) -> None:
        line = f"swb: {defuse(printable(text))}\n".encode(errors="replace")
        await self.send(thin.PASSING if is_passing else thin.ERRORS, line)

    async def send(self, kind: bytes, data: bytes = b"") -> None:
        with suppress(ConnectionError):
            await self._socket.send_bytes(kind + data)

    async def wait_gone(self) -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(PING_EVERY_S)
                await self._socket.ping()


def install(agentd: Agentd) -> None:
    node = agentd.node
    runs = node.feature(Runs)

    async def prepare(request: ThinRequest) -> Call:
        if is_contained(request.caller):
            raise Forbidden(
                "This shell is in a container or sandbox, and agentd is outside it. "
                "Use `swb run` outside, or the `run` tool."
            )
        if len(request.args) < 2 or request.stdin is None:
            raise InvalidArgument("The request names no host or no command.")
        errors_go, on, *get = request.args
        me = await node.feature(Identity).of_shell(request.caller)
        command, cwd = request.stdin.split(b"\0"), request.caller.cwd
        return await runs.prepare(me, on, command, cwd, get, merge=errors_go == "merged")

    async def converse(client: _Client) -> None:
        try:
            call = await prepare(ThinRequest.parse(await client.read()))
            await client.send(thin.ID, call.request.id.encode())
            code = await call.run(client)
        except Exception as error:
            await client.say(str(agentd.explain(error)))
            code = thin.FAILED
        await client.send(thin.EXIT, b"%d" % code)

    async def run(request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(compress=False)
        if not socket.can_prepare(request):
            raise InvalidArgument("This is the WebSocket of `swb run`. Programs use POST /v1/run.")
        await socket.prepare(request)
        client = _Client(socket)
        running, gone = node.spawn(converse(client)), node.spawn(client.wait_gone())
        try:
            await asyncio.wait([running, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            gone.cancel()
        return socket

    async def send_signal(request: web.Request) -> web.Response:
        id, _, number = (await request.text()).partition(" ")
        if (call := runs.calls.get(id)) and number in map(str, thin.SIGNALS):
            call.interrupt(int(number))
        return web.Response()

    agentd.route("GET", "/thin/run", run)
    agentd.route("POST", "/thin/run/signal", send_signal)
