"""Message latency and throughput, over REST and through the command line."""

import selectors
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import json

from swb.bench import measure
from swb.machine.scratch import Host, Mesh, wait_until
from swb.protocol import secrets
from swb.protocol.errors import SwbError

SENDERS = 16


def run(scale: measure.Scale) -> Iterator[measure.Row]:
    with Mesh() as mesh:
        alone = mesh.add("alone", **measure.UNLIMITED).start()
        yield measure.latency(
            "send to a waiting receiver, one host", deliveries(alone, alone, scale)
        )
        yield from _verbs(alone, scale)
        alone.stop()
        alpha, bravo = mesh.joined("alpha", "bravo", **measure.UNLIMITED)
        yield measure.latency(
            "send to a waiting receiver, two hosts", deliveries(alpha, bravo, scale)
        )
        yield _throughput(alpha, bravo, scale.of(30_000, 500), scale.body)
    yield from _secret_scans(scale)


def pair(source: Host, target: Host, label: str) -> tuple[str, str]:
    label = f"{label}-{time.monotonic_ns()}"
    sender, reader = source.register(f"from-{label}"), target.register(f"to-{label}")
    source.wait_to_know(reader)
    return sender, reader


def deliveries(source: Host, target: Host, scale: measure.Scale, rounds: int = 500) -> list[float]:
    """Milliseconds from the start of a send until a waiting long poll has the message."""
    sender, reader = pair(source, target, "latency")
    sending, reading = measure.Caller(source), measure.Caller(target)
    samples = []
    for _ in range(scale.of(rounds, 20)):
        reading.start("inbox", me=reader, wait_seconds=30)
        time.sleep(0.003)
        started = time.perf_counter()
        sending.start("send", from_=sender, to=reader, body=scale.body)
        (message,) = reading.finish()["messages"]
        samples.append((time.perf_counter() - started) * 1000)
        sending.finish()
        reading("ack", me=reader, msg_id=message["msg_id"])
    return samples


def flood(source: Host, pairs: list[tuple[str, str]], count: int, body: str) -> str:
    """Each pair keeps one send in flight until `count` are answered. Gives the last one's id."""
    waiting = selectors.DefaultSelector()
    for sender, reader in pairs:
        connection = measure.Caller(source).connection
        request = json.encode({"from": sender, "to": reader, "body": body})
        waiting.register(connection.socket, selectors.EVENT_READ, (connection, request))
        connection.send("POST", "/v1/send", request)
    unsent, answer = count - len(pairs), b""
    while waiting.get_map():
        for key, _ in waiting.select():
            connection, request = key.data
            status, answer = connection.response()
            if status != 200:
                raise SwbError(f"A send failed: {answer!r}")
            if unsent > 0:
                unsent -= 1
                connection.send("POST", "/v1/send", request)
            else:
                waiting.unregister(key.fileobj)
                connection.close()
    return str(json.decode(answer)["msg_id"])


def _throughput(source: Host, target: Host, count: int, body: str) -> measure.Row:
    pairs = [pair(source, target, f"flood{number}") for number in range(SENDERS)]
    started = time.perf_counter()
    last = flood(source, pairs, count, body)
    wait_until(lambda: source.call("status", msg_id=last)["state"] == "arrived", "replication")
    rate = count / (time.perf_counter() - started)
    return measure.Row(
        f"durable sends, {SENDERS} senders", rate, "/s", note="until the peer has them all"
    )


def _secret_scans(scale: measure.Scale) -> Iterator[measure.Row]:
    """Source code is the slow case, since its long names look like the start of a key."""
    code = "".join(file.read_text() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    for text in (scale.body, code[:16_000], code[:1_000_000]):
        runs, started = scale.of(20_000_000 // len(text), 1), time.process_time()
        for _ in range(runs):
            secrets.find(text)
        cpu_us = (time.process_time() - started) / runs * 1e6
        yield measure.Row(f"looking for secrets in {len(text):,} characters", cpu_us, "µs of CPU")


def _verbs(host: Host, scale: measure.Scale) -> Iterator[measure.Row]:
    sender, reader = pair(host, host, "cli")
    runs, body = scale.of(60, 3), scale.body
    unacked = [host.call("send", from_=sender, to=reader, body=body)["msg_id"] for _ in range(runs)]
    for verb, me, arguments in [
        ("inbox", reader, [[]] * runs),
        ("ack", reader, [[msg_id] for msg_id in unacked]),
        ("send", sender, [[reader, "-m", body]] * runs),
        ("peers", sender, [[]] * runs),
    ]:
        commands = [[measure.SWB_SCRIPT, verb, *each] for each in arguments]
        env = {**host.env, "SWB_AGENT_ID": me}
        yield measure.against_bare_python(f"swb {verb}, whole process", commands.pop, env, runs)
