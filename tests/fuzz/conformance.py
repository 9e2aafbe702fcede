"""Runs the MCP conformance suite's scenarios that apply to a server with only its own tools.

The suite can't send a token, so it goes through a proxy that adds one and changes nothing else.
"""

import asyncio
import sys

import aiohttp
from aiohttp import web

from swb.machine.scratch import Mesh

SUITE = ["npx", "--yes", "@modelcontextprotocol/conformance@0.1.16", "server"]
SCENARIOS = ["server-initialize", "ping", "tools-list", "dns-rebinding-protection"]


async def run(host):
    async def forward(request):
        headers = {**request.headers, "Authorization": f"Bearer {host.token}"}
        url, body = host.url + request.path, await request.read()
        async with http.request(request.method, url, headers=headers, data=body) as answer:
            content = await answer.read()
            return web.Response(
                body=content, status=answer.status, content_type=answer.content_type
            )

    async with aiohttp.ClientSession() as http:
        runner = web.ServerRunner(web.Server(forward))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        url, failed = f"http://localhost:{runner.addresses[0][1]}/mcp", []
        for scenario in SCENARIOS:
            suite = await asyncio.create_subprocess_exec(
                *SUITE, "--url", url, "--scenario", scenario, cwd=host.home
            )
            failed += [scenario] * bool(await suite.wait())
        await runner.cleanup()
    print(f"{len(SCENARIOS)} scenarios; failed: {failed or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    with Mesh() as mesh:
        sys.exit(asyncio.run(run(mesh.add("conformance").start())))
