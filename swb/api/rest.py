"""`POST /v1/<name>` for every operation, and GET for those that only read."""

from functools import partial

from aiohttp import web
from msgspec.inspect import ListType

from swb.api.server import Agentd, json_response
from swb.features.sessions import Directory
from swb.node.operations import Operation, plain_type


def install(agentd: Agentd) -> None:
    directory = agentd.node.feature(Directory)

    async def post(op: Operation, request: web.Request) -> web.Response:
        fields = op.from_json(await request.read())
        # The command line says whose shell it runs in.
        shell = request.query.get("shell") if request.query_string else None
        return json_response(
            await agentd.call(op.name, fields, directory.own(shell) if shell else None)
        )

    async def get(op: Operation, request: web.Request) -> web.Response:
        lists = [name for name, item in op.fields.items() if isinstance(plain_type(item), ListType)]
        query = request.query
        fields = {name: query.getall(name) if name in lists else query[name] for name in query}
        return json_response(await agentd.call(op.name, op.from_fields(fields, from_text=True)))

    for op, _ in agentd.node.operations.values():
        agentd.route("POST", f"/v1/{op.name}", partial(post, op))
        if op.read_only:
            agentd.route("GET", f"/v1/{op.name}", partial(get, op))
