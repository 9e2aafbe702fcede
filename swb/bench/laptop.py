"""Latency as on real laptops, whose disks sync slowly and whose links have delay.

Run as a module, it is an agentd that delays each disk sync and each frame that it sends.
"""

import asyncio
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from unittest import mock

from swb import settings
from swb.bench.mail import deliveries, pair
from swb.bench.measure import UNLIMITED, Caller, Row, Scale, latency, timed_ms
from swb.machine.scratch import Mesh, join
from swb.node.exchange import Channel, Exchange

SYNC_MS = 10
LINK_MS = 40


def run(scale: Scale) -> Iterator[Row]:
    slow = f"syncs {SYNC_MS} ms"
    with Mesh() as mesh:
        alpha, bravo = hosts = [mesh.add(name, **UNLIMITED) for name in ("alpha", "bravo")]
        for host in hosts:
            host.command = [sys.executable, "-P", "-m", __name__]
        join(alpha.start(), bravo.start())
        yield latency(f"send, one host, {slow}", deliveries(alpha, alpha, scale, 100), "one sync")
        yield latency(
            f"send, two hosts, {slow}, link {LINK_MS} ms",
            deliveries(alpha, bravo, scale, 100),
            f"one link and two syncs are {LINK_MS + 2 * SYNC_MS} ms",
        )
        sender, reader = pair(alpha, alpha, "busy")
        sending, hooked, samples = Caller(alpha), Caller(alpha), []
        hooked.hook("SessionStart")
        for _ in range(scale.of(200, 10)):
            sending.start("send", from_=sender, to=reader, body=scale.body)
            time.sleep(0.002)
            samples.append(timed_ms(hooked.hook, "PostToolUse"))
            sending.finish()
        yield latency(f"a hook with no mail, during a sync of {SYNC_MS} ms", samples)


class _SlowDisk(sqlite3.Connection):
    _synced_changes = 0

    def commit(self) -> None:
        if self.total_changes != self._synced_changes:
            self._synced_changes = self.total_changes
            time.sleep(SYNC_MS / 1000)
        super().commit()


class _SlowLink:
    bytes_received = 0

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def send(self, frame: bytes) -> None:
        self._in_flight.put_nowait((time.monotonic() + LINK_MS / 1000, frame))

    async def receive(self) -> bytes:
        return await self._channel.receive()

    async def send_due_frames(self) -> None:
        with suppress(OSError):
            while True:
                due_s, frame = await self._in_flight.get()
                await asyncio.sleep(due_s - time.monotonic())
                await self._channel.send(frame)


_serve = Exchange.serve


async def _serve_slowly(exchange: Exchange, peer: str, channel: Channel) -> str:
    link = _SlowLink(channel)
    sending = asyncio.create_task(link.send_due_frames())
    try:
        return await _serve(exchange, peer, link)
    finally:
        sending.cancel()


if __name__ == "__main__":
    from swb.agentd import daemon

    connect = partial(sqlite3.connect, factory=_SlowDisk)
    with (
        mock.patch.object(sqlite3, "connect", connect),
        mock.patch.object(Exchange, "serve", _serve_slowly),
    ):
        daemon.serve(settings.load())
