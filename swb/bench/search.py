"""Search on a large store, and what building its index costs everyone else."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from swb.bench import stores
from swb.bench.measure import Caller, Row, Scale, latency, timed_ms
from swb.machine.scratch import Host, Mesh

# The store's words follow Zipf's law, with "the" first, "deploy" 14th and "timeout" 30th.
QUERIES: dict[str, dict[str, Any]] = {
    "a rare word": {"query": "needle"},
    "the commonest word": {"query": "the"},
    "three common words": {"query": "deploy timeout staging"},
    "a phrase": {"query": '"deploy timeout"'},
    "a prefix": {"query": "migr*"},
    "a prefix of very common words": {"query": "tes*"},
    "a common word from one sender": {"query": "the", "sender": "s7"},
    "a common word, as one session": {"query": "the", "me": "s7"},
    "three common words, as one session": {"query": "deploy timeout staging", "me": "s7"},
    "a common word, as a session with no mail": {"query": "the", "me": "newcomer"},
    "a phrase of common words that never occurs": {"query": '"lint staging retry timeout"'},
    "the worst phrase, of the five commonest words": {"query": '"to the a in of"'},
}


def run(scale: Scale) -> Iterator[Row]:
    messages = scale.of(1_000_000, 2_000)
    with Mesh() as mesh:
        host = stores.filled(mesh, "big", messages, indexed=False)
        yield from _indexing(host, messages)
        yield from _searches(host, messages, scale.of(50, 5))


def _searches(host: Host, messages: int, runs: int) -> Iterator[Row]:
    call = Caller(host)
    host.register("newcomer")

    def after_a_send() -> float:
        call("send", from_="s1", to="s2", body="a needle in the haystack")
        return timed_ms(call, "search", query="needle")

    yield latency(f"search {messages:,} messages: just sent", [after_a_send() for _ in range(runs)])
    for name, fields in QUERIES.items():
        samples = [timed_ms(call, "search", **fields) for _ in range(runs)]
        hits = len(call("search", **fields)["hits"])
        yield latency(f"search {messages:,} messages: {name}", samples, f"{hits} hits")


def _indexing(host: Host, messages: int) -> Iterator[Row]:
    call = Caller(host)
    samples: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(timed_ms, stores.wait_for_index, host)
        while not samples or not building.done():
            samples.append(timed_ms(call, "inbox", me="s3", limit=1))
            time.sleep(0.01)
    yield Row(f"index {messages:,} messages from nothing", building.result() / 1000, "s")
    yield latency("inbox read while indexing", samples)
