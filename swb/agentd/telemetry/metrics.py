"""`/metrics` and `/healthz`. No label holds an agent id or anything else that a caller makes up."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import get_args

from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from swb import __version__
from swb.api.server import Agentd, json_response
from swb.features.claims import Ledger
from swb.features.hosts import Hosts
from swb.features.mail import Inboxes
from swb.features.sessions import Directory, Liveness
from swb.features.sessions.shapes import State
from swb.log.store import Changes
from swb.node import Node

PATHS = ("/metrics", "/healthz")  # All that the metrics listener serves.
BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 60)
TEXT_FORMAT = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


def install(agentd: Agentd) -> None:
    registry, tally = CollectorRegistry(), _Tally(agentd.node)
    registry.register(tally)
    ProcessCollector(registry=registry)
    durations = Histogram(
        "swb_operation_seconds",
        "Time to answer an operation, with any wait that it asked for.",
        ["operation"],
        buckets=BUCKETS_S,
        registry=registry,
    )
    duration_of = cache(durations.labels)

    def count_call(operation: str, outcome: str, seconds: float) -> None:
        tally.calls[operation, outcome] += 1
        duration_of(operation).observe(seconds)

    async def metrics(_request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers=TEXT_FORMAT)

    async def healthz(_request: web.Request) -> web.Response:
        return json_response({"status": "ok", "version": __version__})

    agentd.on_call.append(count_call)
    agentd.node.on_commit.append(tally.count_commit)
    agentd.route("GET", "/metrics", metrics)
    agentd.route("GET", "/healthz", healthz, public=True)


class _Tally(Collector):
    """Counts in plain integers on the hot paths, and works everything else out at a scrape."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self.calls = Counter[tuple[str, str]]()
        self._events = Counter[str]()
        self._commits = 0

    def count_commit(self, changes: Changes) -> None:
        self._commits += 1
        for event, _ in changes.events:
            self._events[event.kind()] += 1

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("swb_build", "The running version.", {"version": __version__})
        yield from self._work()
        yield from self._state()
        yield from self._mesh()

    def _work(self) -> Iterator[Metric]:
        calls = CounterMetricFamily(
            "swb_operations", "Operations answered.", labels=["operation", "outcome"]
        )
        for labels, count in self.calls.items():
            calls.add_metric(labels, count)
        yield calls
        events = CounterMetricFamily("swb_events", "Events stored, from any host.", labels=["kind"])
        for kind, count in self._events.items():
            events.add_metric([kind], count)
        yield events
        yield CounterMetricFamily("swb_commits", "Transactions committed.", self._commits)

    def _state(self) -> Iterator[Metric]:
        node = self._node
        sessions = Counter(dict.fromkeys(get_args(State), 0))
        local = [mailbox for mailbox in node.feature(Directory).local() if not mailbox.is_operator]
        sessions.update(map(node.feature(Liveness).state, local))
        yield _gauge("swb_sessions", "This host's sessions.", "state", sessions)
        unacked = node.feature(Inboxes).count_all()
        yield GaugeMetricFamily("swb_inbox_messages", "Unacked mail on this host.", unacked)
        ledger = node.feature(Ledger)
        held = len(ledger.held(ledger.open.values()))
        yield GaugeMetricFamily("swb_claims", "Claims held in the mesh.", held)
        size = 0
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                size += Path(f"{node.settings.database}{suffix}").stat().st_size
        yield GaugeMetricFamily("swb_database_bytes", "The database and its WAL.", size)

    def _mesh(self) -> Iterator[Metric]:
        exchange = self._node.exchange
        yield GaugeMetricFamily("swb_links", "Open links.", len(self._node.links))
        yield CounterMetricFamily("swb_records_received", "From peers.", exchange.records_received)
        yield CounterMetricFamily("swb_records_stored", "New among those.", exchange.records_stored)
        rows = self._node.feature(Hosts).others()
        for name, meaning, field, scale in [
            ("connected", "Whether a member is in reach, by any route.", "connected", 1),
            ("lag_records", "Our records that it lacked when last heard.", "lag", 1),
            ("round_trip_seconds", "Along its route.", "round_trip_ms", 0.001),
            ("clock_skew_seconds", "How far its clock is ahead.", "clock_skew_ms", 0.001),
        ]:
            values = {row.name: getattr(row, field) for row in rows}
            known = {host: value * scale for host, value in values.items() if value is not None}
            yield _gauge(f"swb_host_{name}", meaning, "host", known)


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
