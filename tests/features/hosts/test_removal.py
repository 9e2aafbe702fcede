"""Hosts that remove each other, on the simulator's hosts."""

import asyncio
from itertools import permutations

import pytest

from tests.simulator.scripts import cut_off, play


@pytest.mark.parametrize("heard", [*permutations([1, 2]), ([1, 2],)], ids=str)
def test_two_hosts_that_remove_each_other_are_both_out_whoever_is_heard_first(heard):
    async def script(sim, witness, alpha, bravo, absent):
        sim.removed = alpha
        await absent.stop()
        with cut_off(sim, alpha), cut_off(sim, bravo):
            await alpha.call("host_remove", name=bravo.name)
            await bravo.call("host_remove", name=alpha.name)
            await alpha.stop(), await bravo.stop()
        for turn in heard:
            for number in turn if isinstance(turn, list) else [turn]:
                await sim.hosts[number].start()
            await asyncio.sleep(5)
        await absent.start()
        await sim.settle()
        for host in (witness, absent):
            assert host.node.members.removed == {alpha.id: bravo.id, bravo.id: alpha.id}

    play(script, size=4)


def test_members_agree_though_each_heard_a_different_removal_and_both_removers_died():
    async def script(sim, one, other, alpha, bravo):
        sim.removed = alpha
        sides = [{one, alpha}, {other, bravo}]
        sim.network.cuts |= {(a, b) for us, them in permutations(sides) for a in us for b in them}
        await alpha.call("host_remove", name=bravo.name)
        await bravo.call("host_remove", name=alpha.name)
        await asyncio.sleep(2)
        await alpha.stop(), await bravo.stop()
        sim.network.heal()
        await sim.settle()
        assert sim.members == [one, other]

    play(script, size=4)


def test_a_removed_host_takes_nobody_but_its_remover_with_it():
    async def script(sim, remover, bystander, gone):
        sim.removed = gone
        with cut_off(sim, gone):
            await remover.call("host_remove", name=gone.name)
            await gone.call("host_remove", name=bystander.name)
            await asyncio.sleep(1)
        await sim.settle()
        assert sim.members == [remover, bystander]

    play(script, size=3)
