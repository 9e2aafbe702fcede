"""What the real harnesses printed or recorded, cut down to the fields that are read.

They retry a failing provider for minutes, which is too long to wait for in a test.
"""

import json

import pytest

from swb import harnesses
from swb.harnesses.shared.headless import ModelCall, Run, is_busy
from swb.harnesses.shared.records import GrowingFiles
from swb.workers.backend import CutOff, Job, Options, Unavailable
from swb.workers.monitor import SILENT_STEPS, Monitor

BODY = '{"type":"api_error","code":503,"message":"mock failure"}'


@pytest.fixture
def run(tmp_path):
    return Run("m", "normal", None, None, tmp_path, tmp_path, tmp_path)


def launcher(harness):
    return harnesses.named(harness).headless


def claude(status, text):
    ended = {"type": "result", "subtype": "success", "session_id": "s", "num_turns": 1}
    return "claude", ended | {"is_error": True, "api_error_status": status, "result": text}


def codex(text):
    return "codex", {"type": "turn.failed", "error": {"message": text}}


def opencode(**data):
    return "opencode", {"type": "error", "error": {"name": "APIError", "data": data}}


def pi(text):
    message = {"content": [], "stopReason": "error", "errorMessage": text}
    return "pi", {"type": "turn_end", "message": message}


OUTAGES = [
    claude(503, "API Error: 503 mock failure."),
    claude(None, "API Error: Connection dropped (ECONNRESET)."),
    codex("unexpected status 401 Unauthorized: mock failure"),
    codex("unexpected status 503 Service Unavailable: mock failure"),
    codex("exceeded retry limit, last status: 429 Too Many Requests"),
    codex("stream disconnected before completion: error sending request"),
    opencode(message="mock failure", statusCode=401, isRetryable=False),
    opencode(message="mock failure", statusCode=503, isRetryable=True),
    opencode(message="Cannot connect to API: ECONNRESET", isRetryable=True),
    pi(f"503: {BODY}"),
    pi("Connection error.: other side closed (UND_ERR_SOCKET)"),
]
BAD_REQUESTS = [
    claude(400, "API Error: 400 mock failure"),
    codex(BODY.replace("503", "400")),
    opencode(message="mock failure", statusCode=400, isRetryable=False),
    pi("400: the prompt says connection error"),
]


@pytest.mark.parametrize("ending", OUTAGES + BAD_REQUESTS)
def test_only_an_outage_is_no_fault_of_the_job(run, ending):
    harness, event = ending
    assert launcher(harness).read(json.dumps(event).encode(), run).busy == (ending in OUTAGES)


@pytest.mark.parametrize(
    ("message", "busy"),
    [("exception TypeError: fetch failed sending request", True), (BODY, True), ("A bug", False)],
)
def test_geminis_code_500_is_an_outage_only_if_its_message_says_so(message, busy):
    assert is_busy(message) == busy


@pytest.mark.parametrize(
    ("code", "details", "busy"),
    [
        ("provider.api_error", {"statusCode": 503}, True),
        ("provider.connection_error", {}, True),
        ("provider.api_error", {"statusCode": 400}, False),
    ],
)
def test_only_kimis_records_have_the_providers_status(run, code, details, busy):
    error = {"code": code, "message": "mock failure", "details": details}
    launcher("kimi").note_record({"type": "turn.ended", "agentId": "main", "error": error}, run)
    assert run.failure.busy == busy


def test_only_kimis_records_show_that_an_answer_was_cut_off(run):
    event = {"type": "step.end", "finishReason": "max_tokens"}
    launcher("kimi").note_record({"agentId": "main", "event": event}, run)
    assert run.failure.cut_off


@pytest.mark.parametrize(
    ("output", "refused"),
    [
        ("approval request failed", True),
        ("Process exited with code 1\nOutput:\ntouch: 'made': Read-only file system\n", True),
        ("Process exited with code 0\nOutput:\nnotes.md: Read-only file system\n", False),
        ("Process exited with code 1\nOutput:\n2 tests failed\n", False),
    ],
)
def test_codex_records_what_its_sandbox_refused(run, output, refused):
    payload = {"type": "function_call_output", "output": output}
    launcher("codex").note_record({"type": "response_item", "payload": payload}, run)
    assert bool(run.refused) == refused


def test_a_half_written_record_waits_for_its_end(tmp_path):
    files, path = GrowingFiles(), tmp_path / "records"
    path.write_text("one\ntw")
    assert files.added_to(path) == b"one\n"
    path.write_text("one\ntwo\n")
    assert files.added_to(path) == b"two\n"


def test_a_harness_that_works_without_reporting_usage_is_stopped(run):
    monitor = Monitor(Job("", Options(max_tokens=10)), run, launcher("pi"))
    run.steps = SILENT_STEPS
    with pytest.raises(Unavailable, match="reports no usage"):
        monitor.check()


def test_a_final_answer_that_passes_the_limit_is_kept(run):
    monitor = Monitor(Job("", Options(max_tokens=10)), run, launcher("pi"))
    run.calls, run.answered_by = {"a": ModelCall("m", 20, 1, cost_usd=1)}, "a"
    monitor.update()
    monitor.check()
    run.calls["b"] = run.calls["a"]
    with pytest.raises(CutOff):
        monitor.check()


def test_a_published_price_allows_for_the_cache(run):
    pytest.importorskip("genai_prices", reason="needs the prices extra")
    job = Job("")
    run.calls = {n: ModelCall("openai/gpt-5.5", 1000, 10, n) for n in (0, 900)}
    Monitor(job, run, launcher("codex")).update()
    assert 0 < job.usage[1].cost_usd < job.usage[0].cost_usd / 2
