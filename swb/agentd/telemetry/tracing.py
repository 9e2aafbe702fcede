"""A trace for each message, from send to ack, exported over OTLP after the commits.

Each host exports the spans of what it did itself. They join up with no context on the wire,
because the trace's id is the message's id and the root span's id is a hash of its key.
"""

import asyncio
import importlib
import logging
from collections import deque
from typing import TYPE_CHECKING

from msgspec import Struct

from swb.api.server import Agentd
from swb.features.mail import Inboxes, Receipt, Sent
from swb.log.store import Changes
from swb.node import Node
from swb.protocol.ids import host_of

if TYPE_CHECKING:
    from swb.agentd.telemetry.otlp import Exporter

GATHER_S = 0.2
# Past this, the oldest spans are dropped. Mail never waits for a collector.
MAX_UNEXPORTED = 20_000


class OtelSettings(Struct):
    # Not OTEL_EXPORTER_OTLP_ENDPOINT: agentd may inherit that from a harness that started it.
    endpoint: str | None = None


def install(agentd: Agentd) -> None:
    if endpoint := agentd.settings.section("otel", OtelSettings).endpoint:
        tracer = _Tracer(agentd.node)
        agentd.node.on_commit.append(tracer.note)
        agentd.node.spawn(tracer.export_forever(endpoint))


class _Tracer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._unexported: deque[tuple[Sent | Receipt, str, int]] = deque(maxlen=MAX_UNEXPORTED)
        self._due = asyncio.Event()

    def note(self, changes: Changes) -> None:
        now_ms = self._node.world.wall_ms()
        for event, origin in changes.events:
            if isinstance(event, Sent | Receipt):
                self._unexported.append((event, origin.host, now_ms))
                self._due.set()

    async def export_forever(self, endpoint: str) -> None:
        try:
            otlp = await asyncio.to_thread(importlib.import_module, "swb.agentd.telemetry.otlp")
        except ImportError:
            logging.getLogger("swb").error("no traces: SWB_OTEL_ENDPOINT needs swb's `otel` extra")
            self._node.on_commit.remove(self.note)
            return
        exporter: Exporter = otlp.Exporter(endpoint, self._node.name, MAX_UNEXPORTED)
        try:
            while True:
                await self._due.wait()
                await asyncio.sleep(GATHER_S)
                self._due.clear()
                while self._unexported:
                    self._export(exporter, *self._unexported.popleft())
                    await asyncio.sleep(0)
        finally:
            while self._unexported:
                self._export(exporter, *self._unexported.popleft())
            exporter.close()

    def _export(self, out: "Exporter", event: Sent | Receipt, author: str, at_ms: int) -> None:
        me = self._node.host
        if isinstance(event, Sent):
            if author == me:
                out.add("send", None, event, at_ms)
            for mailbox in event.recipients:
                if host_of(mailbox) == me:
                    out.add("arrived", mailbox, event, at_ms)
        elif author == me:
            for _, sent in self._node.feature(Inboxes).find(event.message.split(":")[1]):
                if sent.topic == event.message:
                    out.add(event.step.name.lower(), event.mailbox, sent, at_ms)
