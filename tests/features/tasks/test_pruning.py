"""Pruning, on the simulator's hosts, where weeks can pass."""

import asyncio

import pytest

from swb.features.tasks.restore import CATCH_UP_EVERY_MS
from swb.node.node import Node
from swb.protocol.limits import DAY_MS
from tests.simulator.simulation import Simulation, simulate

OPERATOR = {"me": "operator"}


@pytest.fixture
def play(monkeypatch):
    """Run a script in place of the random work. The usual checks follow it."""

    def play(script):
        monkeypatch.setattr(Simulation, "_work", lambda sim: script(sim, *sim.hosts))
        simulate(0, size=2, only=[""])

    return play


async def post(host, title, **fields):
    return (await host.call("task_create", **OPERATOR, title=title, **fields)).task_id


async def completed(sim, host, title):
    task_id = await post(host, title)
    await host.call("task_update", **OPERATOR, task_id=task_id, status="completed", result=title)
    await sim.settle()
    return task_id


async def hear_everyone(sim):
    sim.skip_ahead(CATCH_UP_EVERY_MS + 1)
    await asyncio.sleep(3)


async def titles_after(days, sim, host):
    sim.skip_ahead(days * DAY_MS)
    await host.run(Node.prune)
    return [task.title for task in (await host.call("tasks")).tasks]


def test_open_work_and_the_results_that_it_needs_are_kept(play):
    async def script(sim, alpha, _bravo):
        await completed(sim, alpha, "spare")
        await post(alpha, "open", depends_on=[await completed(sim, alpha, "needed")])
        await alpha.call("task_cancel", **OPERATOR, task_id=await post(alpha, "cancelled"))
        await hear_everyone(sim)
        assert await titles_after(8, sim, alpha) == ["needed", "open", "cancelled"]
        assert await titles_after(400, sim, alpha) == ["needed", "open"]

    play(script)


def test_a_result_is_kept_while_a_member_has_not_been_heard_since(play):
    async def script(sim, alpha, bravo):
        await completed(sim, alpha, "done")
        await bravo.stop()
        assert await titles_after(90, sim, alpha) == ["done"]
        await bravo.start()
        await asyncio.sleep(5)
        assert await titles_after(0, sim, alpha) == []

    play(script)


def test_a_result_comes_back_for_work_that_was_posted_while_apart(play):
    async def script(sim, alpha, bravo):
        done = await completed(sim, alpha, "the result")
        await hear_everyone(sim)
        sim.network.cuts |= {(alpha, bravo), (bravo, alpha)}
        await post(bravo, "late", depends_on=[done], home=alpha.name)
        assert await titles_after(8, sim, alpha) == []
        sim.network.heal()
        task = (await alpha.call("task_take", **OPERATOR, wait_seconds=55)).task
        assert [each.result for each in task.dependencies] == ["the result"]

    play(script)
