"""Hands finished spans to the OpenTelemetry SDK, which batches and sends them on its own thread."""

import threading
from hashlib import sha256

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags
from ulid import ULID

from swb import __version__
from swb.features.mail import Sent

LAST_EXPORT_S = 2
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_SCOPE = InstrumentationScope("swb", __version__)


def _context(sent: Sent, key: str, *, is_remote: bool) -> SpanContext:
    span_id = int.from_bytes(sha256(key.encode()).digest()[:8])
    return SpanContext(int(ULID.from_str(sent.envelope.msg_id)), span_id, is_remote, _SAMPLED)


class Exporter:
    def __init__(self, endpoint: str, host: str, max_queued: int) -> None:
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._batches = BatchSpanProcessor(
            OTLPSpanExporter(url), max_queued, schedule_delay_millis=1000
        )
        self._resource = Resource.create(
            {"service.name": "swb", "service.version": __version__, "host.name": host}
        )

    def add(self, name: str, mailbox: str | None, sent: Sent, at_ms: int) -> None:
        """A step of a message towards `mailbox`, or its send if that is None.

        Every span starts at the send, so its length is how long the message took to that step.
        """
        envelope = sent.envelope
        root = _context(sent, sent.topic, is_remote=bool(mailbox))
        # Two hosts' clocks may disagree, and a span can't end before it starts.
        start_ms = min(round(envelope.sent_at.timestamp() * 1000), at_ms)
        attributes = {
            "messaging.system": "swb",
            "messaging.message.id": envelope.msg_id,
            "messaging.message.conversation_id": envelope.thread_id,
            "messaging.destination.name": envelope.room or envelope.to,
            "swb.from": envelope.from_,
            "swb.ticket": envelope.ticket,
        }
        span = ReadableSpan(
            name,
            _context(sent, f"{sent.topic} {mailbox} {name}", is_remote=False) if mailbox else root,
            root if mailbox else None,
            self._resource,
            attributes,
            kind=SpanKind.CONSUMER if mailbox else SpanKind.PRODUCER,
            status=Status(StatusCode.ERROR if name == "expired" else StatusCode.UNSET),
            start_time=start_ms * 1_000_000,
            end_time=at_ms * 1_000_000,
            instrumentation_scope=_SCOPE,
        )
        self._batches.on_end(span)

    def close(self) -> None:
        # The SDK would retry a dead collector for half a minute, while agentd should be stopping.
        last_export = threading.Thread(target=self._batches.shutdown, daemon=True)
        last_export.start()
        last_export.join(LAST_EXPORT_S)
