"""What reaches a worker's model, and what others are told of that."""

import asyncio
from contextlib import asynccontextmanager

from swb.client import Client
from swb.workers.backend import Backend
from swb.workers.notes import QUICK_JOB_S
from swb.workers.worker import Worker
from tests.workers.helpers import eventually, peer, post, reaches, task


class Held(Backend):
    """A model that answers each prompt when the test lets it."""

    def __init__(self, name, *, remembers=True, is_program=False):
        self.name, self.remembers, self.is_program = name, remembers, is_program
        self.prompts, self.go = [], asyncio.Semaphore(0)

    async def run(self, job):
        self.prompts.append(job.prompt)
        await self.go.acquire()
        job.conversation = "so far" if self.remembers else None
        return f"answer {len(self.prompts)}"


@asynccontextmanager
async def working(host, backend):
    async with Client(host.env) as client:
        worker = Worker(client, backend, state_dir=host.state_dir, tags=[backend.name])
        running = asyncio.create_task(worker.run())
        await worker.ready.wait()
        try:
            yield
        finally:
            running.cancel()
            await asyncio.wait([running])


async def test_mail_to_a_busy_worker_is_shown_only_when_its_model_gets_it(solo):
    async with working(solo, model := Held("busy")):
        post(solo, "first", required_all=["busy"])
        await eventually(lambda: model.prompts)
        sent = solo.call("send", from_="operator", to="busy", body="then this")

        def state():
            return solo.call("status", msg_id=sent["msg_id"])["state"]

        assert state() == "arrived" and len(model.prompts) == 1
        model.go.release()
        await eventually(lambda: model.prompts[1:] == ["then this"] and state() == "shown")


async def test_notes_from_before_and_during_a_task_reach_the_model(solo):
    task_id = post(solo, "port it", required_all=["noted"])
    solo.call("task_update", me="operator", task_id=task_id, note="use v2")
    async with working(solo, model := Held("noted")):
        await eventually(lambda: model.prompts)
        assert "| use v2" in model.prompts[0]
        solo.call("task_update", me="operator", task_id=task_id, note="and add tests")
        await asyncio.sleep(QUICK_JOB_S)
        model.go.release()
        await eventually(lambda: model.prompts[1:] or task(solo, task_id)["result"])
        assert "| and add tests" in model.prompts[-1] and "use v2" not in model.prompts[-1]
        model.go.release()
        assert (await asyncio.to_thread(reaches, solo, task_id))["result"] == "answer 2"


async def test_the_author_of_a_note_that_a_worker_cannot_use_is_told(solo):
    author = solo.register("author")
    async with working(solo, command := Held("deaf", remembers=False, is_program=True)):
        task_id = post(solo, "count", required_all=["deaf"])
        await eventually(lambda: command.prompts)
        solo.call("task_update", me=author, task_id=task_id, note="skip the comments")
        await asyncio.sleep(QUICK_JOB_S)
        command.go.release()
        [mail] = await eventually(lambda: solo.call("inbox", me=author)["messages"], 10)
    assert task_id in mail["body"] and "was not read" in mail["body"]
    assert command.prompts == ["count"]


def test_a_session_that_holds_a_task_is_told_of_a_note(solo):
    holder = solo.register("holder", capabilities=["held"])
    task_id = post(solo, "by hand", required_all=["held"])
    solo.call("task_take", me=holder, task_id=task_id)
    for author in (holder, "operator"):
        solo.call("task_update", me=author, task_id=task_id, note="a remark")
    [mail] = solo.call("inbox", me=holder)["messages"]
    assert f"added a note to task {task_id}" in mail["body"]


def test_a_command_with_tags_takes_only_work_that_asks_for_it(solo, start_worker):
    start_worker(solo, "counter", "--exec", "wc -w", "--tag", "count", "--tag", "words")
    unasked = [post(solo, "Fix the login bug", required_all=tags) for tags in ([], ["worker"])]
    asking = [{"required_all": ["count"]}, {"required_any": ["words", "x"]}]
    for fields in [*asking, {"assigned_to": "counter"}]:
        assert reaches(solo, post(solo, "one two", **fields))["result"].strip() == "2"
    assert [task(solo, each)["status"] for each in unasked] == ["pending", "pending"]
    assert "requires count or words" in task(solo, unasked[1])["waiting_because"]
    assert "agent" not in peer(solo, "counter")["capabilities"]
    assert "No worker takes work" in solo.swb("ask", "anything").stderr
