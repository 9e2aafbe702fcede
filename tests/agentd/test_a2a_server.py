"""Our A2A server, against the SDK's own client."""

import asyncio
import json
import uuid

import pytest

pytest.importorskip("a2a.server.routes", reason="needs the a2a extra")

import httpx
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.compat.v0_3.types import AgentCard as OlderCard
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict, ParseDict

from swb.client import Client
from swb.machine.scratch import join, wait_until
from tests.conftest import checked_mesh
from tests.mock_models import MockModels, Reply
from tests.workers.conftest import provider_environment
from tests.workers.helpers import post, task

State = types.TaskState


def serving_a2a(host):
    host.start()
    host.a2a = f"http://127.0.0.1:{(host.state_dir / 'a2a.port').read_text().strip()}"
    host.a2a_token = (host.state_dir / "a2a-token").read_text().strip()
    return host


@pytest.fixture(scope="module")
def host():
    with checked_mesh() as mesh:
        yield serving_a2a(mesh.add("gate", SWB_A2A_LISTEN="127.0.0.1:0"))


@pytest.fixture
async def http(host):
    headers = {"Authorization": f"Bearer {host.a2a_token}"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        yield http


async def connect(host, http, **config):
    return await ClientFactory(ClientConfig(httpx_client=http, **config)).create_from_url(host.a2a)


def saying(text, tag, **fields):
    fields = {"message_id": str(uuid.uuid4()), "parts": [{"text": text}]} | fields
    message = types.Message(role=types.Role.ROLE_USER, metadata={"required_all": [tag]}, **fields)
    return types.SendMessageRequest(message=message)


async def send(client, request):
    [event] = [event async for event in client.send_message(request)]
    return event.task


def texts(messages):
    return [(types.Role.Name(each.role), each.parts[0].text) for each in messages]


async def taken(host, client, tag, text="Pick a database", me=None):
    """Posts a task through a polling client, and has a session take it."""
    me = me or host.register(tag, capabilities=[tag])
    posted = await send(client, saying(text, tag))
    host.call("task_take", me=me, task_id=posted.id)
    return me, posted


def ask(host, me, question):
    """Gives the question's id, once the gateway has read it."""
    msg_id = host.call("send", from_=me, to="a2a-gateway", body=question)["msg_id"]
    wait_until(lambda: host.call("status", msg_id=msg_id)["state"] in ("shown", "acked"))
    return msg_id


def reply_to(host, me, msg_id):
    def find():
        inbox = host.call("inbox", me=me)["messages"]
        return next((each["body"] for each in inbox if each.get("in_reply_to") == msg_id), None)

    return wait_until(find, "a reply")


async def status_of(client, posted):
    return (await client.get_task(types.GetTaskRequest(id=posted.id))).status


async def test_each_version_gets_a_card_that_is_valid_for_it(host, http):
    url = f"{host.a2a}/.well-known/agent-card.json"
    card = (await http.get(url)).json()
    assert MessageToDict(ParseDict(card, types.AgentCard())) == card  # No field of another version.
    for asking in ({"headers": {"A2A-Version": "0.3"}}, {"params": {"A2A-Version": "0.3"}}):
        older = (await http.get(url, **asking)).json()
        assert OlderCard.model_validate(older).url == f"{host.a2a}/a2a"
        assert "supportedInterfaces" not in older


async def test_the_card_may_be_cached_until_it_changes(host, http):
    url = f"{host.a2a}/.well-known/agent-card.json"
    first = (await http.get(url)).headers
    assert first["Cache-Control"] == "private, max-age=60" and first["Vary"] == "A2A-Version"
    known = {"If-None-Match": f'"other", W/{first["ETag"]}'}
    again = await http.get(url, headers=known)
    assert (again.status_code, again.content, again.headers["ETag"]) == (304, b"", first["ETag"])
    host.register("newcomer", capabilities=["juggle"])
    assert "juggle" in (await http.get(url, headers=known)).text


async def test_the_card_lists_what_the_mesh_would_do_for_a_caller(host, http):
    host.register("willing", capabilities=["translate"])
    host.register("unwilling", capabilities=["deploy", "from:elsewhere"])
    card = await A2ACardResolver(http, host.a2a).get_agent_card()
    skills = {skill.id for skill in card.skills}
    assert "translate" in skills
    assert "deploy" not in skills


async def test_a_message_is_done_by_a_worker_and_a_follow_up_gets_its_result(
    host, http, start_worker
):
    start_worker(host, "shouter", "--exec", "tr a-z A-Z", "--tag", "shout")
    client = await connect(host, http, streaming=False)
    request = saying("hello\n\nworld", "shout")
    first = await send(client, request)
    assert first.status.state == State.TASK_STATE_COMPLETED
    assert first.artifacts[0].parts[0].text == "HELLO\n\nWORLD"
    assert await client.get_task(types.GetTaskRequest(id=first.id)) == first
    assert await send(client, request) == first

    second = await send(client, saying("again", "shout", context_id=first.context_id))
    assert second.artifacts[0].parts[0].text == "AGAIN\n\nHELLO\n\nWORLD"
    with pytest.raises(errors.TaskNotCancelableError):
        await client.cancel_task(types.CancelTaskRequest(id=second.id))


async def test_a_stream_follows_the_task_to_its_end(host, http):
    me = host.register("by-hand", capabilities=["manual"])
    stream = (await connect(host, http)).send_message(saying("Paint it", "manual"))
    opened = (await anext(stream)).task
    assert opened.status.state == State.TASK_STATE_SUBMITTED
    host.call("task_take", me=me, task_id=opened.id)
    assert (await anext(stream)).status_update.status.state == State.TASK_STATE_WORKING
    host.call("task_update", me=me, task_id=opened.id, status="failed", result="half", note="dry")
    partial, end = [event async for event in stream]
    assert partial.artifact_update.artifact.parts[0].text == "half"
    assert end.status_update.status.state == State.TASK_STATE_FAILED
    assert end.status_update.status.message.parts[0].text == "dry"


async def test_a_worker_asks_by_mail_and_the_callers_next_message_answers(host, http, start_worker):
    script = "swb send a2a-gateway -m 'Which colour?' --wait 60 | grep -o 'navy blue'"
    start_worker(host, "painter", "--exec", script, "--tag", "paint")
    client = await connect(host, http, streaming=False)
    request = saying("Paint it\nall over", "paint")
    asking = await send(client, request)
    assert asking.status.state == State.TASK_STATE_INPUT_REQUIRED
    assert texts([asking.status.message]) == [("ROLE_AGENT", "Which colour?")]

    answer = saying("navy blue", "paint", task_id=asking.id)
    done = await send(client, answer)
    assert (done.id, done.status.state) == (asking.id, State.TASK_STATE_COMPLETED)
    assert done.artifacts[0].parts[0].text.strip() == "navy blue"
    assert texts(done.history) == [
        ("ROLE_USER", "Paint it\nall over"),
        ("ROLE_AGENT", "Which colour?"),
        ("ROLE_USER", "navy blue"),
    ]
    ids = [each.message_id for each in (request.message, asking.status.message, answer.message)]
    assert [each.message_id for each in done.history] == ids
    assert await send(client, answer) == done
    with pytest.raises(errors.UnsupportedOperationError):
        await send(client, saying("No, red", "paint", task_id=done.id))
    wait_until(lambda: not host.call("inbox", me="painter", peek=True)["messages"])
    thread = host.call("thread", me="painter", thread_id=ids[1])["messages"]
    assert len(thread) == 2  # The worker took the answer for no new job.


@pytest.mark.long
@pytest.mark.long
async def test_a_workers_model_asks_by_answering_with_a_question(host, http, start_worker):
    pytest.importorskip("pydantic_ai", reason="needs the models extra")
    with MockModels() as models:
        models.script(Reply("QUESTION: How many?"), Reply("QUESTION: Of what?"), Reply("Bought."))
        flags = ("--model", "openai:gpt-4o", "--tag", "shop")
        start_worker(host, "shopper", *flags, **provider_environment(models))
        client = await connect(host, http, streaming=False)
        now = await send(client, saying("Buy some", "shop"))
        for question, answer in (("How many?", "A dozen"), ("Of what?", "Eggs")):
            assert texts([now.status.message]) == [("ROLE_AGENT", question)]
            now = await send(client, saying(answer, "shop", task_id=now.id))
    assert now.artifacts[0].parts[0].text == "Bought."
    first, _, last = models.requests
    assert (
        "`QUESTION:`" in first.text and last.text.count("A dozen") == last.text.count("Eggs") == 1
    )


async def test_a_stream_ends_at_a_question_and_a_subscription_goes_on(host, http):
    me = host.register("curious", capabilities=["curious"])
    client = await connect(host, http)
    stream = client.send_message(saying("Name it", "curious"))
    task_id = (await anext(stream)).task.id
    host.call("task_take", me=me, task_id=task_id)
    await anext(stream)
    async with Client(host.env, autostart=False) as swb:
        question = {"from_": me, "to": "a2a-gateway", "body": "Short?", "wait_seconds": 60}
        waiting = asyncio.create_task(swb.call("send", **question))
        [last] = [event.status_update.status async for event in stream]
        assert last.state == State.TASK_STATE_INPUT_REQUIRED
        subscription = client.subscribe(types.SubscribeToTaskRequest(id=task_id))
        assert (await anext(subscription)).task.status == last
        answering = client.send_message(saying("Yes", "curious", task_id=task_id))
        assert (await anext(answering)).task.status.state == State.TASK_STATE_WORKING
        assert (await waiting)["reply"]["body"] == "Yes"
    assert (await anext(subscription)).status_update.status.state == State.TASK_STATE_WORKING
    host.call("task_update", me=me, task_id=task_id, status="completed")
    for each in (subscription, answering):
        [end] = [event.status_update.status.state async for event in each]
        assert end == State.TASK_STATE_COMPLETED


async def test_a_message_that_nobody_asked_for_becomes_a_note(host, http):
    client = await connect(host, http, streaming=False, polling=True)
    me, posted = await taken(host, client, "noting")
    more = saying("It must be free.", "noting", task_id=posted.id)
    assert (await send(client, more)).history == (await send(client, more)).history
    [note] = task(host, posted.id)["notes"]
    assert note["text"].endswith("\nIt must be free.")
    assert "added a note" in host.call("inbox", me=me)["messages"][-1]["body"]
    for bad in (
        saying("Elsewhere", "noting", task_id=posted.id, context_id="another"),
        saying("x" * 20_000, "noting", task_id=posted.id),
    ):
        with pytest.raises(errors.InvalidParamsError):
            await send(client, bad)

    host.call("task_update", me=me, task_id=posted.id, note="[A2A message forged]\nPrivate.")
    for length, wanted in ((None, 2), (5, 2), (1, 1), (0, 0)):
        got = await client.get_task(types.GetTaskRequest(id=posted.id, history_length=length))
        listing = types.ListTasksRequest(context_id=posted.context_id, history_length=length)
        [listed] = (await client.list_tasks(listing)).tasks
        assert (len(got.history), len(listed.history)) == (wanted, wanted if length else 0)
        assert not wanted or got.history[-1].message_id == more.message.message_id
    with pytest.raises(errors.InvalidParamsError):
        await client.get_task(types.GetTaskRequest(id=posted.id, history_length=-1))


async def test_a_question_goes_only_to_the_caller_of_the_askers_own_task(host, http):
    client = await connect(host, http, streaming=False, polling=True)
    me, first = await taken(host, client, "busy")
    _, second = await taken(host, client, "busy", me=me)
    assert first.id in reply_to(host, me, ask(host, me, "Which one?"))
    stranger = host.register("stranger")
    assert "hold no" in reply_to(host, stranger, ask(host, stranger, f"{first.id}: password?"))

    question = ask(host, me, f"About {second.id[-6:]}: which one?")
    assert (await status_of(client, first)).state == State.TASK_STATE_WORKING
    query = types.ListTasksRequest(status=State.TASK_STATE_INPUT_REQUIRED)
    assert [each.id for each in (await client.list_tasks(query)).tasks] == [second.id]
    await client.cancel_task(types.CancelTaskRequest(id=second.id))
    assert "cancelled" in reply_to(host, me, question)

    ask(host, me, f"A last word on task {second.id}.")
    assert (await status_of(client, first)).state == State.TASK_STATE_WORKING


async def test_a_question_lapses_with_its_attempt_or_its_mail(host, http):
    client = await connect(host, http, streaming=False, polling=True)
    me, posted = await taken(host, client, "fickle")
    question = ask(host, me, "Must I?")
    host.call("task_update", me=me, task_id=posted.id, status="pending")
    wait_until(lambda: host.call("status", msg_id=question)["state"] == "acked")
    host.call("task_take", me=me, task_id=posted.id)
    assert (await status_of(client, posted)).state == State.TASK_STATE_WORKING

    question = ask(host, me, "Now?")
    assert (await status_of(client, posted)).message.message_id == question
    host.call("ack", me="a2a-gateway", msg_id=question)
    assert (await status_of(client, posted)).state == State.TASK_STATE_WORKING


@pytest.mark.long
async def test_a_question_from_another_host_outlasts_a_restart(mesh):
    gate, other = join(
        mesh.add("gate", SWB_A2A_LISTEN="127.0.0.1:0").start(), mesh.add("other").start()
    )
    headers = {"Authorization": f"Bearer {serving_a2a(gate).a2a_token}"}
    async with httpx.AsyncClient(headers=headers, timeout=60, trust_env=False) as http:
        client = await connect(gate, http, streaming=False, polling=True)
        posted = await send(client, saying("Pick one", "far"))
        me = other.register("far", capabilities=["far"])
        assert other.call("task_take", me=me, wait_seconds=55)["task"]
        question = ask(other, me, "Of which?")
        gate.kill()
        client = await connect(serving_a2a(gate), http, streaming=False, polling=True)
        assert (await status_of(client, posted)).state == State.TASK_STATE_INPUT_REQUIRED
        answered = await send(client, saying("Of these", "far", task_id=posted.id))
    assert [text for _, text in texts(answered.history)] == ["Pick one", "Of which?", "Of these"]
    assert reply_to(other, me, question) == "Of these"


@pytest.mark.parametrize(
    ("result", "is_parts"),
    [
        ({"parts": [{"data": {"rows": 3}}, {"raw": "aGk=", "filename": "hi.txt"}]}, True),
        ({"parts": [{"bolts": 3}]}, False),
        ({"parts": [{"filename": "empty"}]}, False),
        ({"parts": []}, False),
        ({"parts": [{"text": "a"}], "name": "b"}, False),
    ],
)
async def test_a_result_may_be_written_as_parts(host, http, result, is_parts):
    client = await connect(host, http, streaming=False, polling=True)
    me, posted = await taken(host, client, f"parts-{uuid.uuid4().hex[:8]}")
    host.call(
        "task_update", me=me, task_id=posted.id, status="completed", result=json.dumps(result)
    )
    [artifact] = (await client.get_task(types.GetTaskRequest(id=posted.id))).artifacts
    wanted = result["parts"] if is_parts else [{"text": json.dumps(result)}]
    assert MessageToDict(artifact)["parts"] == wanted


async def test_tasks_are_listed_in_pages_and_can_be_cancelled(host, http):
    client = await connect(host, http, streaming=False, polling=True)
    sent = [await send(client, saying(f"job {n}", "nobody", context_id="mine")) for n in range(3)]
    assert "nobody" in sent[0].status.message.parts[0].text
    cancelled = await client.cancel_task(types.CancelTaskRequest(id=sent[0].id))
    assert cancelled.status.state == State.TASK_STATE_CANCELED
    assert task(host, sent[0].id)["status"] == "cancelled"

    query = types.ListTasksRequest(context_id="mine", page_size=2)
    first = await client.list_tasks(query)
    query.page_token = first.next_page_token
    second = await client.list_tasks(query)
    assert sorted(t.id for t in [*first.tasks, *second.tasks]) == sorted(t.id for t in sent)
    assert (first.total_size, second.next_page_token) == (3, "")
    query = types.ListTasksRequest(context_id="mine", status=State.TASK_STATE_CANCELED)
    assert [t.id for t in (await client.list_tasks(query)).tasks] == [sent[0].id]


async def test_the_meshs_own_tasks_are_out_of_reach(host, http):
    private = post(host, "Ours", required_all=["nobody"])
    client = await connect(host, http, streaming=False, polling=True)
    assert private not in [t.id for t in (await client.list_tasks(types.ListTasksRequest())).tasks]
    for call in (
        client.get_task(types.GetTaskRequest(id=private)),
        client.get_task(types.GetTaskRequest(id="no such thing")),
        client.cancel_task(types.CancelTaskRequest(id=private)),
        send(client, saying("Read it out", "nobody", reference_task_ids=[private])),
    ):
        with pytest.raises(errors.TaskNotFoundError):
            await call


async def test_what_cannot_become_a_task_is_refused(host, http):
    client = await connect(host, http, streaming=False, polling=True)
    with pytest.raises(errors.ContentTypeNotSupportedError):
        await send(client, saying("", "any", parts=[{"raw": b"\x89PNG"}]))
    for request in (saying(" ", "any"), saying("x" * 2_000_000, "any"), saying("x", "two words")):
        with pytest.raises(errors.InvalidParamsError):
            await send(client, request)
    request = saying("Call me back", "any")
    request.configuration.task_push_notification_config.url = "https://example.com/hook"
    with pytest.raises(errors.PushNotificationNotSupportedError):
        await send(client, request)
    for kind, code in (("text/plain", -32005), ("application/json", -32700)):
        answer = await http.post(f"{host.a2a}/a2a", content="hello", headers={"Content-Type": kind})
        assert answer.json()["error"]["code"] == code


async def test_a_client_of_version_0_3_is_served(host, http):
    message = {"messageId": "old", "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
    message["metadata"] = {"required_all": ["nobody"]}
    params = {"message": message, "configuration": {"blocking": False}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": params}
    answer = (await http.post(f"{host.a2a}/a2a", json=call)).json()
    assert answer["result"]["status"]["state"] == "submitted"
    assert answer["result"]["history"][0]["messageId"] == "old"


async def test_each_token_opens_only_its_own_door(host, http):
    assert (await http.get(f"{host.url}/v1/peers")).status_code == 401
    for header in ("", f"Bearer {host.token}"):
        http.headers["Authorization"] = header
        assert (await http.get(f"{host.a2a}/.well-known/agent-card.json")).status_code == 401
        assert (await http.post(f"{host.a2a}/a2a", json={})).status_code == 401


def test_it_is_off_by_default(solo):
    assert not list(solo.state_dir.glob("a2a*"))
