"""Claims, offers and leases under wrong clocks and long sleeps, on the simulator's hosts."""

import asyncio
import re
from unittest import mock

import pytest

from swb.features.claims.arbiter import ClaimArbiter
from swb.features.claims.handoffs import Handoffs
from swb.protocol.limits import HOUR_MS
from tests.features.tasks.scripts import session
from tests.simulator.hosts import PAGE_BYTES
from tests.simulator.scripts import bodies, cut_off, play


def take(host, me="a"):
    return host.call("claim", me=me, subject="ENG-1", exclusive=True)


@pytest.mark.parametrize("skew_hours", [5, -5])
def test_a_lease_lasts_its_four_hours_on_a_host_whose_clock_is_wrong(skew_hours):
    async def script(sim, alpha, bravo):
        bravo.clock_error_ms = skew_hours * HOUR_MS
        assert (await take(alpha)).certainty == "confirmed"
        assert (await take(bravo)).outcome == "refused"
        assert len((await bravo.call("claims")).claims) == 1
        await alpha.stop()
        sim.skip_ahead(3.9 * HOUR_MS)
        assert (await take(bravo)).outcome == "refused"
        sim.skip_ahead(0.2 * HOUR_MS)
        assert (await bravo.call("claims")).claims == []

    play(script)


@pytest.mark.parametrize("step_hours", [5, -5])
def test_setting_the_holders_clock_neither_ends_nor_stretches_its_lease(step_hours):
    async def script(sim, alpha, bravo):
        with cut_off(sim, bravo):
            assert (await take(alpha)).certainty == "provisional"
        alpha.clock_error_ms = step_hours * HOUR_MS
        await asyncio.sleep(15)
        for host in (alpha, bravo):
            assert [each.certainty for each in (await host.call("claims")).claims] == ["confirmed"]
        sim.skip_ahead(4.1 * HOUR_MS)
        await sim.settle()
        for host in (alpha, bravo):
            assert (await host.call("claims")).claims == []

    play(script)


def test_a_session_on_a_lease_keeps_its_task_through_its_hosts_sleep():
    async def script(sim, alpha, _bravo):
        task_id = (await alpha.call("task_create", me="a", title="Work")).task_id
        await alpha.call("task_take", me="b")
        sim.skip_ahead(8 * HOUR_MS)
        await asyncio.sleep(3)
        done = await alpha.call("task_update", me="b", task_id=task_id, status="completed")
        assert done.status == "completed"
        sim.pass_awake(7 * HOUR_MS)
        await asyncio.sleep(3)
        assert (await alpha.call("peers", host="h0")).peers == []

    play(script)


@pytest.mark.parametrize("how", ["stays away", "is removed"])
def test_a_receiver_that_waits_for_a_lost_giver_is_told(how):
    async def script(sim, alpha, bravo):
        await take(bravo)
        with mock.patch.object(Handoffs, "can_decide", return_value=False):  # As of protocol 1.
            offer = await bravo.call("handoff", me="a", claim_id="ENG-1", to="a@h0")
        await sim.settle()
        await bravo.stop()
        assert (await alpha.call("claim", me="a", handoff_id=offer.handoff_id)).outcome == "pending"
        if how == "is removed":
            sim.removed = bravo
            await alpha.call("host_remove", name="h1")
        else:
            sim.skip_ahead(5 * HOUR_MS)
        await asyncio.sleep(3)
        assert sum("claim it yourself" in body for body in await bodies(alpha, "a")) == 1

    play(script)


@pytest.mark.parametrize("step_hours", [5, 500])
def test_a_clock_that_was_set_while_agentd_was_off_hides_no_held_claim(step_hours):
    async def script(sim, alpha, bravo):
        await take(alpha)
        await sim.settle()
        await bravo.stop()
        bravo.clock_error_ms = step_hours * HOUR_MS
        await bravo.start()
        await sim.settle()
        assert (await take(bravo)).outcome == "refused"
        assert [each.state for each in (await bravo.call("claims")).claims] == ["active"]
        assert (await bravo.call("claim", me="b", subject="ENG-1")).overlaps
        sim.skip_ahead(4.1 * HOUR_MS)
        await sim.settle()
        assert "active" not in str(await bravo.call("claims", all=True))

    play(script)


def test_a_claim_that_was_made_under_a_wrong_clock_gives_way_when_its_rival_is_back():
    async def script(sim, alpha, bravo):
        await take(alpha)
        await sim.settle()
        with cut_off(sim, bravo):
            await bravo.stop()
            bravo.clock_error_ms = 5 * HOUR_MS
            await bravo.start()
            assert (await take(bravo)).certainty == "provisional"
        await asyncio.sleep(15)
        assert "You lost your exclusive claim" in (await bodies(bravo, "a"))[0]

    play(script)


def test_a_damaged_host_gives_up_no_claim_until_it_can_tell_the_holder():
    async def script(sim, alpha, bravo):
        async def fill_a_page():
            await bravo.call(
                "doc_put", me="b", name="padding", text=sim.random.randbytes(1800).hex()
            )

        await fill_a_page()
        await session(bravo, "holder")
        await fill_a_page()
        await sim.settle()
        with cut_off(sim, bravo):
            await take(alpha)
            await fill_a_page()  # Which also makes its claim the later one.
            await take(bravo, "holder")
        # It stops after it has heard of the rival, and before it has given way.
        with mock.patch.object(bravo.node.feature(ClaimArbiter), "_start_review"):
            await sim.settle()
            await bravo.stop()
        with cut_off(sim, bravo):
            stored = bravo.path.read_bytes()
            place = re.search(rb'{"kind":"mailbox[^}]*"name":"holder"', stored).start()
            assert bravo.damage(place // PAGE_BYTES + 1)
            await bravo.start()
            await asyncio.sleep(5)
        await asyncio.sleep(20)
        assert "You lost your exclusive claim" in (await bodies(bravo, "holder"))[0]

    play(script)
