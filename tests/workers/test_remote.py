"""Our A2A back end, against the SDK's own server."""

import asyncio
import socket

import pytest

pytest.importorskip("a2a.server.routes", reason="needs the a2a extra")
pytest.importorskip("uvicorn", reason="needs uvicorn")

import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

from swb.protocol.errors import SwbError
from swb.workers.backend import Job, JobFailed
from swb.workers.remote import RemoteBackend
from tests.workers.helpers import eventually


class Agent(AgentExecutor):
    def __init__(self):
        self.contexts, self.tokens, self.cancelled = [], [], False

    async def execute(self, context, event_queue):
        self.contexts.append(context.context_id)
        self.tokens.append(context.call_context.state["headers"].get("authorization"))
        brief = context.get_user_input()
        if brief == "data":
            message = new_text_message("here: ")
            message.parts.append(types.Part(url="https://example.com/report"))
            await event_queue.enqueue_event(message)
            return
        if brief == "chat":
            await event_queue.enqueue_event(new_text_message("no task needed"))
            return
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        if brief == "hang":
            await asyncio.Event().wait()
        elif brief == "fail":
            await task.failed(new_text_message("out of ink"))
        elif brief == "draw":
            picture = types.Part(raw=b"\x89PNG", media_type="image/png", filename="../../a.png")
            await task.add_artifact([picture], "answer")
            await task.complete()
        elif brief == "ask":
            await task.requires_input(new_text_message("Which colour?"))
        else:
            await task.add_artifact([types.Part(text="echo: ")], "answer")
            await task.add_artifact([types.Part(text=brief)], "answer", append=True)
            await task.complete()

    async def cancel(self, context, event_queue):
        self.cancelled = True
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


@pytest.fixture(params=["streaming", "polling"])
async def agent(request):
    agent = Agent()
    listener = socket.create_server(("127.0.0.1", 0))
    agent.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    interface = {
        "url": f"{agent.url}/rpc",
        "protocol_binding": "JSONRPC",
        "protocol_version": "1.0",
    }
    card = types.AgentCard(
        name="Echo",
        supported_interfaces=[interface],
        capabilities={"streaming": request.param == "streaming"},
        skills=[{"id": "echo"}],
    )
    handler = DefaultRequestHandler(agent, InMemoryTaskStore(), card)
    app = Starlette(routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/rpc"))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    serving = asyncio.create_task(server.serve([listener]))
    agent.backend = RemoteBackend(agent.url)
    async with agent.backend.opened():
        yield agent
    server.should_exit = True
    await serving


async def test_a_task_and_its_follow_up_share_a_context(agent, monkeypatch):
    monkeypatch.setenv("SWB_A2A_TOKEN", "sesame")
    job = Job("one")
    assert await agent.backend.run(job) == "echo: one"
    assert await agent.backend.run(Job("two", conversation=job.conversation)) == "echo: two"
    assert await agent.backend.run(Job("chat")) == "no task needed"
    assert agent.contexts[0] == agent.contexts[1] != agent.contexts[2]
    assert set(agent.tokens) == {"Bearer sesame"}
    assert "skill:echo" in agent.backend.tags


async def test_a_failure_or_a_question_fails_the_job_in_the_agents_words(agent):
    with pytest.raises(JobFailed, match=r"failed\. out of ink"):
        await agent.backend.run(Job("fail"))
    with pytest.raises(JobFailed, match=r"input_required\. Which colour"):
        await agent.backend.run(Job("ask"))


async def test_a_cancel_is_passed_on(agent):
    running = asyncio.create_task(agent.backend.run(Job("hang")))
    await eventually(lambda: agent.contexts)
    running.cancel()
    await asyncio.wait([running])
    assert agent.cancelled


async def test_a_server_that_is_no_agent_is_refused_at_the_start(models):
    with pytest.raises(SwbError, match="No A2A agent"):
        async with RemoteBackend(models.url).opened():
            pass


async def test_no_part_of_an_answer_is_dropped(agent, tmp_path):
    backend = RemoteBackend(agent.url, tmp_path)
    async with backend.opened():
        assert "https://example.com/report" in await backend.run(Job("data"))
        result = await backend.run(Job("draw"))
    [kept] = tmp_path.glob("a2a-files/*a.png")
    assert kept.read_bytes() == b"\x89PNG" and str(kept) in result
