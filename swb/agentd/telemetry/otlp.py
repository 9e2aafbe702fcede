"""Hands finished spans to the OpenTelemetry SDK, which batches and sends them on its own thread."""

import threading

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from swb import __version__

LAST_EXPORT_S = 2
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_SCOPE = InstrumentationScope("swb", __version__)


class Exporter:
    def __init__(self, endpoint: str, host: str, max_queued: int) -> None:
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._batches = BatchSpanProcessor(
            OTLPSpanExporter(url), max_queued, schedule_delay_millis=1000
        )
        self._resource = Resource.create(
            {"service.name": "swb", "service.version": __version__, "host.name": host}
        )

    def add(
        self,
        name: str,
        *,
        trace_id: int,
        span_id: int,
        parent_id: int | None,
        times_ms: tuple[int, int],
        attributes: dict[str, str],
        failed: bool,
    ) -> None:
        self._batches.on_end(
            ReadableSpan(
                name,
                SpanContext(trace_id, span_id, False, _SAMPLED),
                SpanContext(trace_id, parent_id, True, _SAMPLED) if parent_id else None,
                self._resource,
                attributes,
                kind=SpanKind.CONSUMER if parent_id else SpanKind.PRODUCER,
                status=Status(StatusCode.ERROR if failed else StatusCode.UNSET),
                start_time=times_ms[0] * 1_000_000,
                end_time=times_ms[1] * 1_000_000,
                instrumentation_scope=_SCOPE,
            )
        )

    def close(self) -> None:
        # The SDK would retry a dead collector for half a minute, while agentd should be stopping.
        last_export = threading.Thread(target=self._batches.shutdown, daemon=True)
        last_export.start()
        last_export.join(LAST_EXPORT_S)
