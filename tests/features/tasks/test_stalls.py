"""A task that can't go on is never left in silence."""

import asyncio

import pytest

from swb.features.sessions import Sessions
from swb.protocol.limits import HOUR_MS
from tests.features.tasks.scripts import (
    OPERATOR,
    minutes_pass,
    notices,
    post,
    session,
    show,
)
from tests.simulator.hosts import HostDown
from tests.simulator.scripts import play


async def nobody_capable(sim, alpha, bravo):
    return await post(alpha, "Work", "a", required_all=["gpu"])


async def assignee_gone(sim, alpha, bravo):
    task_id = await post(alpha, "Work", "a", assigned_to="b@h1", max_attempts=2)
    await bravo.call("task_take", me="b", wait_seconds=5)
    await bravo.call("end", me="b")
    return task_id


async def home_off(sim, alpha, bravo):
    await bravo.stop()
    return await post(alpha, "Work", "a", home="h1")


async def blocked_at_a_home_that_is_off(sim, alpha, bravo):
    await bravo.stop()
    first = await post(alpha, "First")
    await alpha.call("task_cancel", **OPERATOR, task_id=first)
    return await post(alpha, "Work", "a", home="h1", depends_on=[first])


async def untaken(sim, alpha, bravo):
    return await post(alpha, "Work", "a")


async def held(sim, alpha, bravo):
    task_id = await post(alpha, "Work", "a")
    await bravo.call("task_take", me="b", wait_seconds=5)
    return task_id


async def holder_off(sim, alpha, bravo):
    task_id = await held(sim, alpha, bravo)
    await bravo.stop()
    return task_id


@pytest.mark.parametrize(
    ("story", "minutes", "why", "remedy"),
    [
        (assignee_gone, 1, "its assignee, b@h1, is gone", "--to NAME"),
        (nobody_capable, 10, "no session has gpu", "Start a session"),
        (home_off, 10, "its home, h1, is unreachable", "swb hosts remove h1"),
        (blocked_at_a_home_that_is_off, 10, "its home, h1, is unreachable", "swb up"),
        (untaken, 60, "nobody has taken it", "--to NAME"),
        (holder_off, 60, "b@h1 holds it, and its host is unreachable", "swb task retry"),
        (held, 240, "b@h1 has held it", "swb task retry"),
    ],
)
def test_the_creator_is_told_once_why_and_what_to_do(story, minutes, why, remedy):
    async def script(sim, alpha, bravo):
        task_id = await story(sim, alpha, bravo)
        await minutes_pass(sim, minutes / 2)
        assert await notices(alpha, "a") == ""
        await minutes_pass(sim, minutes / 2)
        news = await notices(alpha, "a")
        assert task_id[-6:] in news and why in news and remedy in news
        await alpha.stop()
        await alpha.start()
        await minutes_pass(sim, minutes)
        assert await notices(alpha, "a") == ""

    play(script)


def test_time_asleep_does_not_count():
    async def script(sim, alpha, bravo):
        await holder_off(sim, alpha, bravo)
        await asyncio.sleep(11)
        sim.skip_ahead(8 * HOUR_MS)
        await asyncio.sleep(11)
        assert await notices(alpha, "a") == ""
        sim.pass_awake(HOUR_MS)
        await asyncio.sleep(2)
        assert "its host is unreachable" in await notices(alpha, "a")

    play(script)


def test_a_queue_behind_a_busy_session_is_not_stalled():
    async def script(sim, alpha, _bravo):
        me = await session(alpha, "busy", capabilities=["gpu"])
        for title in ("first", "second"):
            await post(alpha, title, "a", required_all=["gpu"])
        await alpha.call("task_take", me=me)
        await minutes_pass(sim, 120)
        assert await notices(alpha, "a") == ""

    play(script)


def test_the_operator_is_told_when_the_creator_has_ended_or_reads_no_mail():
    async def script(sim, alpha, _bravo):
        creators = [
            "a",
            *[await session(alpha, each, harness=each) for each in ("worker", "gateway")],
        ]
        ids = [await post(alpha, "Work", me, required_all=["gpu"]) for me in creators]
        await alpha.call("end", me="a")
        await minutes_pass(sim, 10)
        news = await notices(alpha, "operator")
        assert [news.count(each[-6:]) for each in ids] == [1, 1, 1]

    play(script)


def test_a_take_that_gives_nothing_says_why():
    async def script(sim, alpha, bravo):
        async def why(**fields):
            answer = await alpha.call("task_take", me="b", **fields)
            assert answer.task is None
            return answer.reason

        assert await why() == "No task is open."
        needs_gpu = await post(alpha, "Work", required_all=["gpu"])
        assert "b@h0 lacks gpu" in await why()
        blocked = await post(alpha, "Work", depends_on=[needs_gpu])
        assert f"it depends on {needs_gpu[-6:]}" in await why(task_id=blocked)
        taken = await held(sim, alpha, bravo)
        assert "b@h1 holds it" in await why(task_id=taken)
        asleep = await home_off(sim, alpha, bravo)
        await asyncio.sleep(1)
        for reason in (await why(), await why(task_id=asleep)):
            assert "its home, h1, is unreachable" in reason and "swb up" in reason
        assert "its home, h1" in (await alpha.call("task_batch", me="b", take=5)).reason

    play(script)


def test_a_session_is_told_of_a_grant_whose_answer_was_lost_in_a_crash():
    async def script(sim, alpha, _bravo):
        task_id = await post(alpha, "Work")
        alpha.crash_at = "after a commit"
        with pytest.raises(HostDown):
            await alpha.call("task_take", me="a")
        await alpha.start()
        await sim.settle()
        assert f"You hold task {task_id}" in await notices(alpha, "a")
        assert task_id[-6:] in (await alpha.call("task_take", me="a")).reason

    play(script)


def test_a_holder_that_was_away_while_its_task_was_moved_is_told_to_stop():
    async def script(sim, alpha, bravo):
        task_id = await holder_off(sim, alpha, bravo)
        for verb in ("cancel", "retry"):
            await alpha.call(f"task_{verb}", me="a", task_id=task_id)
        await bravo.start()
        await sim.settle()
        assert (await notices(bravo, "b")).count(f"Stop work on task {task_id}") == 1

    play(script)


def test_when_two_hosts_stand_in_for_one_home_the_holder_that_loses_is_told():
    async def script(sim, alpha, bravo, home):
        task_id = await post(alpha, "Work", home=home.name)
        await sim.settle()
        await home.stop()
        sim.removed = home
        sim.network.cuts |= {(alpha, bravo), (bravo, alpha)}
        for host in (alpha, bravo):
            await host.call("host_remove", name=home.name)
            assert (await host.call("task_take", me="a")).task
        sim.network.heal()
        await sim.settle()
        loser = bravo if (await show(alpha, task_id)).worker == "a@h0" else alpha
        assert f"Stop work on task {task_id}" in await notices(loser, "a")

    play(script, size=3)


def test_a_task_that_keeps_being_given_back_is_told_of_once_with_the_reason():
    async def script(sim, alpha, _):
        task_id = await post(alpha, "Work", me="a")
        for _ in range(15):
            await alpha.call("task_take", me="b")
            await alpha.call("task_update", me="b", task_id=task_id, status="pending", note="401")
            await minutes_pass(sim, 10)
        assert (await notices(alpha, "a")).count("keeps being given back: 401") == 1

    play(script)


def test_a_host_that_is_never_on_for_a_whole_hour_still_tells():
    async def script(sim, alpha, bravo):
        await untaken(sim, alpha, bravo)
        for _ in range(3):
            assert await notices(alpha, "a") == ""
            await minutes_pass(sim, 25)
            await alpha.stop()
            await alpha.start()
        assert "nobody has taken it" in await notices(alpha, "a")

    play(script)


@pytest.mark.parametrize("holds_it", [False, True])
def test_a_creator_hears_that_the_session_waits_for_its_person(holds_it):
    async def script(sim, alpha, bravo):
        await post(alpha, "Work", "a", assigned_to="b@h1")
        if holds_it:
            await bravo.call("task_take", me="b", wait_seconds=5)
        sessions = bravo.node.feature(Sessions)
        sessions.liveness.report(sessions.directory.own("b"), pause="stopped")
        await minutes_pass(sim, 10)
        assert "b@h1 was stopped by its user" in await notices(alpha, "a")

    play(script)
