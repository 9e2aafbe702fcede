"""Each provider's real client, against a mock of its wire format."""

import asyncio
import re
import threading

import pytest

pytest.importorskip("pydantic_ai", reason="needs the models extra")

from swb.protocol.errors import SwbError
from swb.protocol.usage import by_model, total_tokens, total_usd
from swb.workers.backend import CutOff, Job, JobFailed, Options, Price, Unavailable, Usage
from swb.workers.metering import RetryPolicy, connect
from swb.workers.model import ModelBackend
from tests.mock_models import Failure, Reply

CLAUDE = "anthropic:claude-haiku-4-5"
GPT = "openai:gpt-6.1-terra"
LOCAL = "ollama:qwen3:8b"
APIS = {
    CLAUDE: "anthropic",
    GPT: "responses",
    "openai-chat:gpt-4o": "chat",
    "google:gemini-3.5-flash-lite": "gemini",
    LOCAL: "chat",
}
HASTY = RetryPolicy(retries=3, first_wait_s=0.001)
every_provider = pytest.mark.parametrize("model", APIS)


async def answer(job, model=CLAUDE, **settings):
    backend = ModelBackend(model, **{"retry_policy": HASTY} | settings)
    async with backend.opened():
        return await backend.run(job)


def output_limit(request):
    settings = request.body | request.body.get("generationConfig", {})
    return next(v for name, v in settings.items() if re.fullmatch("max.*[tT]okens", name))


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
    models.script(Reply("The first half", cut_off=True))
    job = Job("hello", Options(max_output_tokens=500))
    with pytest.raises(CutOff) as failure:
        await answer(job, model, max_output_tokens=100)
    assert failure.value.partial == "The first half"
    assert output_limit(models.requests[0]) == 100
    assert total_tokens(job.usage) == 15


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


def test_a_local_model_with_a_hosted_fallback_does_not_pass_for_local(models):
    assert "host:cloud" not in ModelBackend(LOCAL, fallbacks=["ollama:gemma3:4b"]).tags
    assert "host:cloud" in ModelBackend(LOCAL, fallbacks=[CLAUDE]).tags
