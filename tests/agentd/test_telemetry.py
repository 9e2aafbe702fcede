"""Metrics, the audit log and traces, as their collectors see them."""

import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families
from ulid import ULID

from swb.machine.scratch import wait_until
from swb.protocol.errors import UnknownRecipient
from tests.mesh.conftest import deliver, sessions

PAGE = Path(__file__).parents[2] / "docs/observability.md"


def _family(sample):
    return re.sub("_(bucket|count|sum|created)$", "", sample)


def audit(host):
    files = sorted(host.state_dir.glob("audit.jsonl*"), reverse=True)
    with suppress(FileNotFoundError):  # It was rotated under us.
        return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]
    return []


def test_metrics_describe_the_mesh_and_name_no_agent(mesh):
    alpha, bravo = mesh.joined("alpha", "bravo", SWB_METRICS_LISTEN="127.0.0.1:0")
    one, two = sessions(alpha, bravo)
    deliver(bravo, two, alpha, one, "hello")
    with pytest.raises(UnknownRecipient):
        alpha.call("send", from_=one, to="nobody", body="hello")

    def scrape():
        port = (alpha.state_dir / "metrics.port").read_text().strip()
        with urlopen(f"http://127.0.0.1:{port}/metrics") as answer:
            families = text_string_to_metric_families(answer.read().decode())
        return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}

    samples = scrape()
    assert samples["swb_operations_total", "send", "unknown_recipient"] == 1
    assert samples["swb_operation_seconds_count", "send"] == 1
    assert samples["swb_events_total", "mail.sent"] == 1
    assert samples["swb_sessions", "live"] == samples["swb_inbox_messages",] == 1
    assert samples["swb_host_connected", "bravo"] == 1
    assert "on-alpha" not in str(samples) and "on-bravo" not in str(samples)
    documented = set(re.findall(r"`(swb_[a-z_]+)`", PAGE.read_text()))
    wait_until(lambda: documented == {_family(name) for name, *_ in scrape() if "swb_" in name})
    bravo.stop()
    wait_until(lambda: scrape()["swb_host_connected", "bravo"] == 0)


def test_the_audit_log_has_each_change_once_and_none_of_the_text(mesh):
    host = mesh.add("alpha", SWB_AUDIT_FILE_BYTES="2000", SWB_AUDIT_OLD_FILES="9").start()
    me, other = host.register("api", summary="SECRET"), host.register("web")
    sent = host.call("send", from_=me, to=other, body="SECRET", ticket="ENG-7", ruling="SECRET")
    host.call("ack", me=other, msg_id=sent["msg_id"])
    claim = host.call("claim", me=me, subject="ENG-7", note="SECRET")
    host.call("handoff", me=me, claim_id=claim["claim_id"], to=other, note="SECRET")
    task = host.call("task_create", me=me, title="SECRET", description="SECRET")["task_id"]
    host.call("task_take", me=other)
    wait_until(lambda: "task.granted" in str(audit(host)))
    host.call("task_update", me=other, task_id=task, status="completed", result="SECRET")
    host.kill()  # Before the last line is written, as a rule.
    host.start()
    wait_until(lambda: "task.reported" in str(audit(host)))

    lines = audit(host)
    assert [line["id"] for line in lines] == list(range(1, len(lines) + 1))
    assert "SECRET" not in str(lines) and host.token not in str(lines)
    details = next(line["details"] for line in lines if line["kind"] == "mail.sent")
    assert (details["from"], details["to"], details["ticket"]) == (me, other, "ENG-7")
    assert (host.state_dir / "audit.jsonl.1").exists()


@pytest.fixture
def collector():
    """An OTLP/HTTP endpoint, whose `spans` are (host, span)."""
    service = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            assert self.path == "/v1/traces"
            for batch in service.ExportTraceServiceRequest.FromString(body).resource_spans:
                resource = {each.key: each.value.string_value for each in batch.resource.attributes}
                server.spans += [(resource["host.name"], s) for s in batch.scope_spans[0].spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_message_is_one_trace_across_hosts(collector, mesh):
    endpoint = f"http://127.0.0.1:{collector.server_port}"
    alpha, bravo = mesh.joined("alpha", "bravo", SWB_OTEL_ENDPOINT=endpoint)
    one, two = sessions(alpha, bravo)
    msg_id = alpha.call("send", from_=one, to=two, body="SECRET")["msg_id"]
    bravo.call("inbox", me=two, wait_seconds=30)
    wait_until(lambda: alpha.call("status", msg_id=msg_id)["state"] == "shown")
    bravo.call("ack", me=two, msg_id=msg_id)
    wait_until(lambda: len(collector.spans) == 4)

    spans = {(host, span.name): span for host, span in collector.spans}
    root = spans.pop(("alpha", "send"))
    assert spans.keys() == {("bravo", "arrived"), ("bravo", "shown"), ("bravo", "acked")}
    assert {span.trace_id for _, span in collector.spans} == {bytes(ULID.from_str(msg_id))}
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    assert spans["bravo", "acked"].start_time_unix_nano == root.start_time_unix_nano
    assert "SECRET" not in str(collector.spans)
