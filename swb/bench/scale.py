"""What size costs: a million messages, a long absence, twenty hosts, and sitting idle."""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import count

import psutil
from prometheus_client.parser import text_string_to_metric_families

from swb.bench import stores
from swb.bench.mail import SENDERS, flood, pair
from swb.bench.measure import UNLIMITED, Caller, Row, Scale, compared, latency, timed_ms
from swb.machine.scratch import Host, Mesh, wait_until


def run(scale: Scale) -> Iterator[Row]:
    yield from _large_store(scale)
    yield from _catching_up(scale)
    yield from _many_hosts(scale)


def _large_store(scale: Scale) -> Iterator[Row]:
    messages = scale.of(1_000_000, 2000)
    with Mesh() as mesh:
        large = stores.filled(mesh, "big", messages)
        empty = mesh.add("empty", **UNLIMITED).start()
        for number in range(20):  # So that `peers` has a page to give on both.
            empty.register(f"s{number}")
        rounds = [_everyday_operations(host, scale) for host in (large, empty)]
        samples = [[one_round() for one_round in rounds] for _ in range(scale.of(400, 10))]
        for name in samples[0][0]:
            large_ms, empty_ms = ([turn[side][name] for turn in samples] for side in (0, 1))
            yield compared(f"{name}, {messages:,} messages", large_ms, empty_ms, "an empty store")
        yield Row(f"agentd's memory, {messages:,} messages", _megabytes(large), "MB")


def _everyday_operations(host: Host, scale: Scale) -> Callable[[], dict[str, float]]:
    sender, reader = pair(host, host, "hot")
    call, numbers = Caller(host), count()
    call.hook("SessionStart")

    def one_round() -> dict[str, float]:
        times, answers = {}, {}

        def timed(name: str, **fields: object) -> None:
            time.sleep(0.002)  # Lets the last operation's background write finish.
            times[name] = timed_ms(lambda: answers.update(call(name, **fields)))

        timed("send", from_=sender, to=reader, body=scale.body)
        timed("inbox", me=reader)
        timed("status", msg_id=answers["msg_id"])
        timed("thread", me=reader, thread_id=answers["thread_id"])
        timed("ack", me=reader, msg_id=answers["msg_id"])
        timed("peers", me=reader, limit=20)
        timed("claim", me=reader, subject=f"HOT-{next(numbers)}", exclusive=True)
        call("release", me=reader, claim_id=answers["claim_id"])
        times["hook"] = timed_ms(call.hook, "PostToolUse")
        return times

    return one_round


def _catching_up(scale: Scale) -> Iterator[Row]:
    missed = scale.of(100_000, 1000)
    with Mesh() as mesh:
        alpha, bravo = mesh.joined("alpha", "bravo", **UNLIMITED)
        pairs = [pair(alpha, bravo, f"missed{number}") for number in range(SENDERS)]
        Caller(bravo).hook("SessionStart")
        bravo.stop()
        last = flood(alpha, pairs, missed, scale.body)
        sending, hooked = Caller(alpha), Caller(bravo.start())
        hooks_ms: list[float] = []
        started = time.perf_counter()
        while not hooks_ms or sending("status", msg_id=last)["state"] == "stored":
            for _ in range(5):
                hooks_ms.append(timed_ms(hooked.hook, "PostToolUse"))
                time.sleep(0.005)
        yield Row(f"catching up {missed:,} messages", time.perf_counter() - started, "s")
        yield latency("a hook meanwhile", hooks_ms)
        yield Row("agentd's memory afterwards", max(map(_megabytes, (alpha, bravo))), "MB")


def _many_hosts(scale: Scale) -> Iterator[Row]:
    with Mesh() as mesh:
        hosts = mesh.joined(*(f"h{number}" for number in range(scale.of(20, 3))), **UNLIMITED)
        for turn in range(1, scale.of(50, 3)):
            for place, host in enumerate(hosts):
                to = f"operator@{hosts[(place + turn) % len(hosts)].name}"
                host.call("send", from_="operator", to=to, body=scale.body)
        wait_until(lambda: _is_quiet(hosts), "the mesh to settle")
        copies = [
            _metric(h, "swb_records_received") / _metric(h, "swb_records_stored") for h in hosts
        ]
        note = f"the worst host, joins included; mean {statistics.mean(copies):.3f}"
        yield Row(f"copies of each record, {len(hosts)} hosts", max(copies), "x", note=note)
    with Mesh() as mesh:
        idle, *_ = mesh.joined(*(f"h{number}" for number in range(scale.of(6, 2))))
        yield from _idle(idle, scale.of(30, 1))


def _is_quiet(hosts: list[Host]) -> bool:
    before = [_metric(host, "swb_records_stored") for host in hosts]
    time.sleep(1.5)
    return before == [_metric(host, "swb_records_stored") for host in hosts]


def _idle(host: Host, seconds: int) -> Iterator[Row]:
    assert host.process
    process = psutil.Process(host.process.pid)

    def usage() -> tuple[float, set[tuple[str, int]]]:
        files = {(path.name, path.stat().st_mtime_ns) for path in host.state_dir.iterdir()}
        return sum(process.cpu_times()[:2]), files

    time.sleep(min(seconds, 5))
    cpu_s, files = usage()
    time.sleep(seconds)
    later_cpu_s, later_files = usage()
    note = f"{len(later_files - files)} files written in {seconds} s"
    percent = (later_cpu_s - cpu_s) / seconds * 100
    yield Row(f"idle, {len(host.linked())} links", percent, "% of a core", note=note)
    yield Row("agentd's memory, idle", _megabytes(host), "MB")


def _megabytes(host: Host) -> float:
    assert host.process
    return psutil.Process(host.process.pid).memory_info().rss / 1e6


def _metric(host: Host, name: str) -> float:
    families = text_string_to_metric_families(host.request("GET", "/metrics")[1].decode())
    return next(family.samples[0].value for family in families if family.name == name)
