"""Sending a large file to another host, and what that does to mail and to memory meanwhile."""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from msgspec import json

from swb.bench import measure
from swb.bench.mail import deliveries, pair
from swb.machine.scratch import Host, Mesh
from swb.protocol.errors import SwbError

MB = 10**6


def run(scale: measure.Scale) -> Iterator[measure.Row]:
    size, rounds = scale.of(500 * MB, 5 * MB), scale.of(5, 1)
    with Mesh() as mesh:
        alpha, bravo = mesh.joined("alpha", "bravo", **measure.UNLIMITED)
        small = [send_ms(alpha, bravo, make(alpha, 100_000)) for _ in range(scale.of(30, 2))]
        yield measure.latency("swb send --attach, 100 kB, until the other host has it", small)
        file, before = make(alpha, size), [_memory(host) for host in (alpha, bravo)]
        took_ms = statistics.median(send_ms(alpha, bravo, file) for _ in range(rounds))
        yield measure.Row(f"the same, {size // MB} MB", size / took_ms / 1000, "MB/s")
        samples, peaks = list[float](), list(before)
        for _ in range(rounds):
            samples += _mail_meanwhile(alpha, bravo, file, scale.body, peaks)
        alone = deliveries(alpha, bravo, scale, rounds=100)
        yield measure.compared("a message to that host meanwhile", samples, alone, "with no file")
        growth = max(peak - first for peak, first in zip(peaks, before, strict=True))
        yield measure.Row("the most that either agentd grew", growth / MB, "MB")


def make(host: Host, size: int) -> Path:
    """Random bytes, which nothing can compress."""
    path = host.home / f"{size}.bin"
    with path.open("wb") as file:
        for offset in range(0, size, MB):
            file.write(os.urandom(min(MB, size - offset)))
        os.fsync(file.fileno())
    return path


def start(source: Host, target: Host, file: Path) -> "subprocess.Popen[bytes]":
    command = [measure.SWB_SCRIPT, "send", f"operator@{target.name}", "-m", "A file", "--attach"]
    return subprocess.Popen([*command, file], env=source.env, stdout=subprocess.PIPE)


def take_back(source: Host, target: Host, output: bytes) -> None:
    """Check that it arrived. Then erase it, or the next round would have nothing to send."""
    sent = json.decode(output)
    if sent.get("copied_to") != [target.name]:
        raise SwbError(f"The file did not arrive: {sent}")
    source.call("redact", me="operator", id=sent["msg_id"], wait_seconds=50)


def send_ms(source: Host, target: Host, file: Path) -> float:
    """The whole command, which ends once the file is verified and synced on both hosts."""
    started = time.perf_counter()
    output, _ = start(source, target, file).communicate()
    took_ms = (time.perf_counter() - started) * 1000
    take_back(source, target, output)
    return took_ms


def _mail_meanwhile(
    source: Host, target: Host, file: Path, body: str, peaks: list[int]
) -> list[float]:
    sender, reader = pair(source, target, "meanwhile")
    ours, theirs = measure.Caller(source), measure.Caller(target)
    samples, after = list[float](), 0
    with start(source, target, file) as sending:
        while not samples or sending.poll() is None:
            theirs.start("inbox", me=reader, after=after, wait_seconds=50)
            time.sleep(0.005)
            started = time.perf_counter()
            ours.start("send", from_=sender, to=reader, body=body)
            after = theirs.finish()["next_after"]
            samples.append((time.perf_counter() - started) * 1000)
            ours.finish()
            peaks[:] = map(max, peaks, map(_memory, (source, target)))
        take_back(source, target, sending.communicate()[0])
    return samples


def _memory(host: Host) -> int:
    assert host.process
    return psutil.Process(host.process.pid).memory_info().rss
