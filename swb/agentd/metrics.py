"""`/metrics` and `/healthz`."""

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from swb import __version__
from swb.agentd.server import Agentd, json_response


def install(agentd: Agentd) -> None:
    node, registry = agentd.node, CollectorRegistry()
    for name, meaning, read in [
        ("links", "Open links.", lambda: len(node.exchange.sync.links)),
        ("records_received", "Records received.", lambda: node.exchange.records_received),
        ("records_stored", "Received records that were new.", lambda: node.exchange.records_stored),
    ]:
        Gauge(f"swb_{name}", meaning, registry=registry).set_function(read)

    async def metrics(_request: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def healthz(_request: web.Request) -> web.Response:
        return json_response({"status": "ok", "version": __version__})

    agentd.route("GET", "/metrics", metrics, monitoring=True)
    agentd.route("GET", "/healthz", healthz, public=True, monitoring=True)
