"""Our A2A server, against the SDK's own client."""

import uuid

import pytest

pytest.importorskip("a2a.server.routes", reason="needs the a2a extra")

import httpx
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.utils import errors

from tests.conftest import checked_mesh
from tests.workers.helpers import post, task

State = types.TaskState


@pytest.fixture(scope="module")
def host():
    with checked_mesh() as mesh:
        host = mesh.add("gate", SWB_A2A_LISTEN="127.0.0.1:0").start()
        host.a2a = f"http://127.0.0.1:{(host.state_dir / 'a2a.port').read_text().strip()}"
        host.a2a_token = (host.state_dir / "a2a-token").read_text().strip()
        yield host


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


async def test_a_client_of_version_0_3_is_served(host, http):
    message = {"messageId": "old", "role": "user", "parts": [{"kind": "text", "text": "hi"}]}
    message["metadata"] = {"required_all": ["nobody"]}
    params = {"message": message, "configuration": {"blocking": False}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": params}
    answer = (await http.post(f"{host.a2a}/a2a", json=call)).json()
    assert answer["result"]["status"]["state"] == "submitted"


async def test_each_token_opens_only_its_own_door(host, http):
    assert (await http.get(f"{host.url}/v1/peers")).status_code == 401
    for header in ("", f"Bearer {host.token}"):
        http.headers["Authorization"] = header
        assert (await http.get(f"{host.a2a}/.well-known/agent-card.json")).status_code == 401
        assert (await http.post(f"{host.a2a}/a2a", json={})).status_code == 401


def test_it_is_off_by_default(solo):
    assert not list(solo.state_dir.glob("a2a*"))
