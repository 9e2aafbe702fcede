"""What reaches a worker's model, and what others are told of that."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from swb.client import Client
from swb.workers.backend import Backend, CostLimit, Unavailable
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
            yield worker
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


async def test_mail_that_leaves_the_inbox_while_it_waits_is_not_answered(solo):
    sender = solo.register("sender")
    async with working(solo, model := Held("late")) as worker:
        post(solo, "first", required_all=["late"])
        await eventually(lambda: model.prompts)
        sent = [solo.call("send", from_=sender, to="late", body=b) for b in ("stale", "fresh")]
        await asyncio.sleep(0.1)  # For the worker to peek.
        # To the worker this looks the same as expiry, which takes far longer.
        await worker.session.ack(sent[0]["msg_id"])
        model.go.release()
        model.go.release()
        [reply] = await eventually(lambda: solo.call("inbox", me=sender)["messages"], 10)
    assert model.prompts[1:] == ["fresh"] and reply["in_reply_to"] == sent[1]["msg_id"]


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


@pytest.mark.parametrize("error", [Unavailable("503"), CostLimit("no more.", "half"), None])
async def test_an_answer_outlasts_a_failed_turn_for_a_note(solo, error):
    name = type(error).__name__.lower()
    author = solo.register(f"author-{name}")

    class Failing(Backend):
        timeout_s = 60 if error else 0.5

        async def run(self, job):
            if job.conversation:
                raise error or await asyncio.Event().wait()
            solo.call("task_update", me=author, task_id=job.task.task_id, note="one more thing")
            await asyncio.sleep(QUICK_JOB_S)
            job.conversation = "so far"
            return "the answer"

    Failing.name = name
    async with working(solo, Failing()):
        task_id = post(solo, "port it", required_all=[name])
        [mail] = await eventually(lambda: solo.call("inbox", me=author)["messages"], 3)
    ended = task(solo, task_id)
    assert (ended["status"], ended["result"]) == ("completed", "the answer")
    assert "was not read" in mail["body"] and "before the latest notes" in str(ended)


async def test_the_author_of_a_note_that_a_worker_cannot_use_is_told(solo, monkeypatch):
    monkeypatch.setattr("swb.workers.notes.QUICK_JOB_S", 60)  # However quick the job was.
    author = solo.register("author")
    async with working(solo, command := Held("deaf", remembers=False, is_program=True)):
        task_id = post(solo, "count", required_all=["deaf"])
        await eventually(lambda: command.prompts)
        solo.call("task_update", me=author, task_id=task_id, note="skip the comments")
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
