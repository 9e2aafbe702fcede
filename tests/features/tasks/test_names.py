"""Work that was given to a name, or posted under one, follows the name."""

import asyncio

import pytest

from swb.node.node import Node
from swb.protocol.errors import Forbidden
from swb.protocol.limits import DAY_MS
from tests.features.tasks.scripts import OPERATOR, notices, post, session, show
from tests.simulator.scripts import play


async def succeed(host, name):
    await host.call("end", me=name)
    return await session(host, name)


def test_a_successor_takes_what_was_assigned_to_its_name_and_not_to_an_agent_id():
    async def script(sim, alpha, bravo):
        first = await session(bravo, "api")
        await sim.settle()
        by_name = await post(alpha, "by name", assigned_to="api")
        by_id = await post(alpha, "by id", assigned_to=first)
        await sim.settle()
        second = await succeed(bravo, "api")
        news = await notices(bravo, second)
        assert news.count(f"You are assigned task {by_name}") == 1 and by_id not in news
        assert (await bravo.call("task_take", me=second, task_id=by_name)).task.worker == "api@h1"
        with pytest.raises(Forbidden):
            await bravo.call("task_take", me=second, task_id=by_id)

    play(script)


def test_a_reassignment_beats_a_succession_that_it_crosses():
    async def script(sim, alpha, bravo):
        await session(bravo, "api")
        await sim.settle()
        task_id = await post(alpha, "Work", assigned_to="api")
        await sim.settle()
        sim.network.cuts |= {(alpha, bravo), (bravo, alpha)}
        await alpha.call("task_update", **OPERATOR, task_id=task_id, assigned_to="a@h0")
        for _ in range(3):
            await succeed(bravo, "api")
        sim.network.heal()
        await sim.settle()
        assert (await show(bravo, task_id)).worker == "a@h0"

    play(script)


def test_a_successor_has_the_creators_say_and_notices_however_old_the_task():
    async def script(sim, alpha, _bravo):
        first = await session(alpha, "lead")
        done, unwanted = [await post(alpha, title, first) for title in ("done", "unwanted")]
        await succeed(alpha, "lead")
        third = await succeed(alpha, "lead")
        sim.skip_ahead(64 * DAY_MS)
        await alpha.run(Node.prune)
        assert len((await alpha.call("tasks", created_by="lead")).tasks) == 2
        await alpha.call("task_cancel", me=third, task_id=unwanted)
        await alpha.call("task_update", **OPERATOR, task_id=done, status="completed")
        news = await notices(alpha, third)
        assert done in news and unwanted not in news

    play(script)


def test_the_operator_hears_of_tasks_whose_creators_host_was_removed():
    async def script(sim, alpha, bravo):
        task_id = await post(bravo, "Work", "a")
        await sim.settle()
        sim.removed = bravo
        await alpha.call("host_remove", name=bravo.name)
        await alpha.call("task_update", me="b", task_id=task_id, status="completed", result="42")
        await asyncio.sleep(1)
        assert task_id in await notices(alpha, "operator")

    play(script)
