"""Each provider's real client, against a mock of its wire format."""

import asyncio
import re
import socket
import threading

import pytest

pytest.importorskip("pydantic_ai", reason="needs the models extra")

from pydantic_ai.toolsets import FunctionToolset

from swb.protocol.errors import SwbError
from swb.protocol.usage import by_model, total_tokens, total_usd
from swb.workers.backend import CutOff, Job, JobFailed, Options, Price, Unavailable, Usage
from swb.workers.metering import RetryPolicy, connect
from swb.workers.model import ModelBackend
from tests.mock_models import Call, Failure, Reply

CLAUDE = "anthropic:claude-haiku-4-5"
GPT = "openai:gpt-6.1-terra"
LOCAL = "ollama:qwen3:8b"
APIS = {
    CLAUDE: "anthropic",
    GPT: "responses",
    "openai-chat:gpt-4o": "chat",
    "google:gemini-3.5-flash-lite": "gemini",
    LOCAL: "ollama",
}
HASTY = RetryPolicy(retries=3, first_wait_s=0.001)
every_provider = pytest.mark.parametrize("model", APIS)


async def answer(job, model=CLAUDE, **settings):
    backend = ModelBackend(model, **{"retry_policy": HASTY} | settings)
    async with backend.opened():
        return await backend.run(job)


def output_limit(request):
    settings = (
        request.body | request.body.get("generationConfig", {}) | request.body.get("options", {})
    )
    return next(
        v for name, v in settings.items() if re.fullmatch("max.*[tT]okens|num_predict", name)
    )


@every_provider
async def test_an_answer_comes_with_its_usage_and_can_be_followed_up(models, model):
    models.script(Reply("Paris", input_tokens=1000, output_tokens=200), Reply("Two million"))
    job = Job("Capital of France?")
    assert await answer(job, model) == "Paris"
    [usage] = job.usage
    assert (usage.model, usage.input_tokens, usage.output_tokens) == (model, 1000, 200)
    assert usage.cost_usd is None if model == LOCAL else 0 < usage.cost_usd < 0.01

    assert await answer(Job("Its size?", conversation=job.conversation), model) == "Two million"
    request = models.requests[1]
    assert request.api == APIS[model]
    assert re.search("France.*Paris.*Its size", request.text, re.DOTALL)
    key = "no-key" if model == LOCAL else f"key-for-{re.split('[-:]', model)[0]}"
    assert key in str(request.headers)


@every_provider
async def test_a_busy_provider_is_tried_again(models, model):
    models.script(Failure(429), Failure(503), Failure(0), Reply("at last"))
    assert await answer(Job("hello"), model) == "at last"


@every_provider
async def test_a_lasting_rate_limit_makes_the_worker_unavailable(models, model):
    models.respond = lambda request: Failure(429, "slow down")
    with pytest.raises(Unavailable, match="slow down"):
        await answer(Job("hello"), model)
    assert len(models.requests) == HASTY.retries + 1


@every_provider
@pytest.mark.parametrize(("status", "outcome"), [(400, JobFailed), (401, Unavailable)])
async def test_a_refusal_is_not_repeated(models, model, status, outcome):
    models.script(Failure(status, "not like that"))
    with pytest.raises(JobFailed, match="not like that") as failure:
        await answer(Job("hello"), model)
    assert failure.type is outcome
    assert len(models.requests) == 1


@every_provider
async def test_a_cut_off_answer_is_reported_as_cut_off_and_paid_for(models, model):
    models.script(Reply("The first half", output_tokens=100, cut_off=True))
    job = Job("hello", Options(max_output_tokens=500))
    with pytest.raises(CutOff) as failure:
        await answer(job, model, max_output_tokens=100)
    assert failure.value.partial == "The first half"
    assert output_limit(models.requests[0]) == 100
    assert total_tokens(job.usage) == 110


async def test_retry_after_is_honoured_unless_it_is_too_long(models):
    models.script(Failure(429, headers={"Retry-After": "1"}), Reply("ok"))
    await answer(Job("hello"))
    assert models.requests[1].at - models.requests[0].at >= 1

    models.script(Failure(429, headers={"Retry-After": "3600"}))
    with pytest.raises(Unavailable):
        await answer(Job("hello"))
    assert len(models.requests) == 3


async def test_a_fallback_from_another_vendor_answers_and_is_the_one_charged(models):
    models.script(Failure(529), Reply("from the fallback"))
    job = Job("hello")
    assert await answer(job, fallbacks=[GPT]) == "from the fallback"
    assert [request.api for request in models.requests] == ["anthropic", "responses"]
    assert [usage.model for usage in job.usage] == [GPT]


async def test_a_call_that_times_out_fails_the_job(models):
    models.script(Reply("late", hold=threading.Event()))
    with pytest.raises(JobFailed, match=r"no answer in 0\.2 s") as failure:
        await answer(Job("hello"), retry_policy=RetryPolicy(timeout_s=0.2))
    assert failure.type is JobFailed


@every_provider
async def test_a_budget_holds_even_if_the_model_uses_all_that_it_may(models, model):
    models.respond = lambda request: Reply(
        "long", input_tokens=len(request.text), output_tokens=output_limit(request)
    )
    job = Job("hello " * 200, Options(max_cost_usd=0.02, prices={model: Price(3, 15)}))
    await answer(job, model)
    assert 0.015 < total_usd(job.usage) <= 0.02


async def test_tokens_bound_a_model_that_has_no_price(models):
    await answer(Job("hello", Options(max_cost_usd=0.000001, max_tokens=2000)), LOCAL)
    assert 1000 < output_limit(models.requests[0]) < 2000


@pytest.mark.parametrize("options", [Options(max_cost_usd=0.0001), Options(max_tokens=100)])
async def test_a_call_that_the_budget_cannot_pay_for_is_never_made(models, options):
    with pytest.raises(CutOff, match="could pass the limit"):
        await answer(Job("hello " * 200, options))
    assert not models.requests


async def test_a_cancelled_call_is_charged_at_its_worst(models):
    models.script(Reply("late", hold=threading.Event()))
    job = Job("hello", Options(max_cost_usd=0.01))
    running = asyncio.create_task(answer(job))
    await asyncio.to_thread(models.wait_for, "hello")
    running.cancel()
    await asyncio.wait([running])
    assert total_usd(job.usage) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("model", ["openai-chat:mine", "ollama:mine"])
async def test_a_compatible_endpoint_is_not_sent_another_vendors_key(models, monkeypatch, model):
    monkeypatch.delenv("OPENAI_BASE_URL")
    await answer(Job("hello"), model, base_url=f"{models.url}/v1")
    assert "key-for-" not in str(models.requests[0].headers)

    monkeypatch.setenv("SWB_MODEL_KEY", "key-for-mine")
    await answer(Job("hello"), model, base_url=f"{models.url}/v1")
    assert models.requests[1].headers["authorization"] == "Bearer key-for-mine"


def test_ollama_cloud_is_a_url_and_a_key(models):
    model = connect("ollama:gpt-oss:120b", "https://ollama.com/v1")
    assert (model.model_name, model.client.api_key) == ("gpt-oss:120b", "key-for-ollama")


@pytest.mark.parametrize(
    ("model", "remedy"),
    [("claude", "PROVIDER:NAME"), ("nobody:x", "Unknown provider"), (CLAUDE, "ANTHROPIC_API_KEY")],
)
def test_a_model_that_cannot_work_is_refused_at_the_start(model, remedy):
    with pytest.raises(SwbError, match=remedy):
        ModelBackend(model)


def test_usage_is_added_up_for_each_model():
    job = Job("", usage=[Usage("a", 1, 2, 0.5), Usage("b", 1, 1), Usage("a", 10, 20, 0.25)])
    assert list(by_model(job.usage)) == [Usage("a", 11, 22, 0.75, calls=2), Usage("b", 1, 1)]


async def test_a_conversation_that_outgrows_the_model_loses_its_older_half(models):
    job = Job("")
    for word in ("first", "second", "third"):
        job = Job(word, conversation=job.conversation)
        if word == "third":
            models.script(Failure(400, "prompt is too long: 250000 tokens > 200000 maximum"))
        await answer(job)
    assert re.findall("first|second|third", str(models.requests[-1].messages)) == [
        "second",
        "third",
    ]
    assert "older half" in job.remarks[0]


def test_a_local_model_with_a_hosted_fallback_does_not_pass_for_local(models):
    assert "host:cloud" not in ModelBackend(LOCAL, fallbacks=["ollama:gemma3:4b"]).tags
    assert "host:cloud" in ModelBackend(LOCAL, fallbacks=[CLAUDE]).tags


@every_provider
@pytest.mark.parametrize("status", [0, 504, 200], ids=["dropped", "gateway", "garbled"])
async def test_a_call_that_may_have_run_is_charged_at_its_bound(models, model, status):
    models.respond = lambda request: Failure(status)
    job = Job("hello", Options(max_cost_usd=0.01, prices={model: Price(3, 15)}))
    with pytest.raises(Exception):  # noqa: B017  Each client has its own for a garbled answer.
        await answer(job, model)
    assert len(models.requests) == 1
    assert total_usd(job.usage) == pytest.approx(0.01, rel=0.01)


@every_provider
async def test_an_answer_that_reports_no_usage_is_charged_at_its_bound(models, model):
    models.script(Reply("ok", input_tokens=0, output_tokens=0))
    await answer(job := Job("hello", Options(max_tokens=2000)), model)
    assert total_tokens(job.usage) == 2000


async def test_a_dropped_call_with_no_bound_has_an_unknown_cost(models):
    models.script(Failure(0))
    await answer(job := Job("hello"))
    assert [usage.cost_usd is None for usage in job.usage] == [True, False]


async def test_a_call_that_never_connects_is_free():
    job = Job("hello", Options(max_cost_usd=0.01))
    with socket.socket() as closed, pytest.raises(Unavailable):
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        await answer(job, "openai-chat:gpt-4o", base_url=url)
    assert not job.usage


def like_ollama(longest_context, answer_tokens=5):
    """Starts with 4,096 tokens of context, and by default cuts what doesn't fit."""

    def respond(request):
        context = min(request.body.get("options", {}).get("num_ctx", 4096), longest_context)
        tokens = len(request.text) // 2
        if tokens + answer_tokens <= context:
            return Reply("read it all", input_tokens=tokens, output_tokens=answer_tokens)
        if request.body.get("truncate", True) or request.body.get("shift", True):
            return Reply("read a part")
        if tokens < context:
            return Reply("half", input_tokens=tokens, output_tokens=context - tokens, cut_off=True)
        return Failure(400, "the input length exceeds the context length")

    return respond


async def test_ollama_gets_the_context_that_a_brief_needs(models):
    models.respond = like_ollama(128_000)
    assert await answer(Job("short"), LOCAL) == "read it all"
    assert "num_ctx" not in models.requests[0].body["options"]
    assert await answer(Job("word " * 20_000), LOCAL) == "read it all"

    models.respond = like_ollama(128_000, answer_tokens=6000)
    assert await answer(job := Job("think hard"), LOCAL) == "read it all"
    assert total_tokens(job.usage) > 4096 + 6000


async def test_a_brief_that_an_ollama_model_cannot_hold_fails_the_job(models):
    models.respond = like_ollama(8192)
    with pytest.raises(JobFailed, match="dependency_bytes"):
        await answer(Job("word " * 20_000), LOCAL)


async def test_an_ollama_that_cannot_refuse_a_long_brief_is_not_used(models):
    models.ollama_version = "0.12.5"
    with pytest.raises(JobFailed, match="Upgrade Ollama"):
        await answer(Job("hello"), LOCAL)
    assert not models.requests


async def test_an_ollama_model_can_call_tools(models):
    def double(number: int) -> int:
        return 2 * number

    models.script(Reply(calls=[Call("double", {"number": 21})]), Reply("done"))
    assert await answer(Job("hello"), LOCAL, toolsets=[FunctionToolset([double])]) == "done"
    *_, asked, result = models.requests[1].messages
    assert asked["tool_calls"][0]["function"] == {"name": "double", "arguments": {"number": 21}}
    assert (result["tool_name"], result["content"]) == ("double", "42")
