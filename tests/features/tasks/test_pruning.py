"""Pruning, on the simulator's hosts, where weeks can pass."""

import asyncio

import pytest

from swb.features.tasks.events import Opened, Spec
from swb.features.tasks.restore import CATCH_UP_EVERY_MS
from swb.features.tasks.snapshots import ASK_EVERY_TICKS
from swb.node.node import Node
from swb.protocol.errors import Conflict
from swb.protocol.limits import DAY_MS
from tests.features.tasks.scripts import OPERATOR, notices, post, show
from tests.simulator.scripts import play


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


def test_open_work_and_the_results_that_it_needs_are_kept():
    async def script(sim, alpha, _bravo):
        await completed(sim, alpha, "spare")
        await post(alpha, "open", depends_on=[await completed(sim, alpha, "needed")])
        await alpha.call("task_cancel", **OPERATOR, task_id=await post(alpha, "cancelled"))
        await hear_everyone(sim)
        assert await titles_after(8, sim, alpha) == ["needed", "open", "cancelled"]
        assert await titles_after(400, sim, alpha) == ["needed", "open"]

    play(script)


def test_a_result_is_kept_while_a_member_has_not_been_heard_since():
    async def script(sim, alpha, bravo):
        await completed(sim, alpha, "done")
        await bravo.stop()
        assert await titles_after(90, sim, alpha) == ["done"]
        await bravo.start()
        await asyncio.sleep(5)
        assert await titles_after(0, sim, alpha) == []

    play(script)


def test_a_result_comes_back_for_work_that_was_posted_while_apart():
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


async def completed_after(days, sim, host, title, dependency):
    task_id = await post(host, title, depends_on=[dependency])
    sim.skip_ahead(days * DAY_MS)
    await host.call("task_update", **OPERATOR, task_id=task_id, status="completed", result=title)
    await hear_everyone(sim)
    return task_id


def test_a_task_can_be_redone_until_its_own_time_is_up():
    async def script(sim, alpha, _bravo):
        second = await completed_after(2, sim, alpha, "b", await completed(sim, alpha, "a"))
        assert await titles_after(5.5, sim, alpha) == ["a", "b"]
        await alpha.call("task_retry", **OPERATOR, task_id=second, redo=True)
        task = (await alpha.call("task_take", **OPERATOR)).task
        assert [each.result for each in task.dependencies] == ["a"]

    play(script)


def test_a_redo_whose_input_is_pruned_is_refused_and_the_result_stays():
    async def script(sim, alpha, _bravo):
        second = await completed_after(2, sim, alpha, "b", await completed(sim, alpha, "a"))
        await post(alpha, "c", depends_on=[second])
        assert await titles_after(9, sim, alpha) == ["b", "c"]
        with pytest.raises(Conflict, match=r"no longer has.*Post it anew"):
            await alpha.call("task_retry", **OPERATOR, task_id=second, redo=True)
        assert (await show(alpha, second)).result == "b"

    play(script)


def test_a_retry_is_refused_when_the_failure_behind_it_was_pruned():
    async def script(sim, alpha, bravo):
        first = await post(alpha, "a")
        await alpha.call("task_update", **OPERATOR, task_id=first, status="failed")
        await hear_everyone(sim)
        sim.network.cuts |= {(alpha, bravo), (bravo, alpha)}
        second = await post(bravo, "b", depends_on=[first])
        assert await titles_after(31, sim, alpha) == []
        sim.network.heal()
        await sim.settle()
        with pytest.raises(Conflict, match="Post it anew"):
            await alpha.call("task_retry", **OPERATOR, task_id=second)
        assert (await show(alpha, second)).status == "failed"

    play(script)


def test_a_task_fails_when_no_host_has_its_dependency():
    async def script(sim, alpha, bravo):
        lost = alpha.node.world.ulid()  # As if a restore had dropped it.
        spec = Spec("orphan", f"{bravo.id}.operator", "", bravo.id, lost, depends_on=(lost,))
        orphan = Opened(bravo.node.world.ulid(), spec)
        await bravo.run(lambda node: node.write(lambda: node.emit(orphan)))
        await hear_everyone(sim)
        await asyncio.sleep(ASK_EVERY_TICKS * (4))
        assert (await show(alpha, orphan.task)).status == "failed"
        assert "which no host has" in await notices(bravo, "operator")

    play(script)
