"""Runs a test's own story on simulated hosts h0, h1 and so on, each with sessions a and b."""

from contextlib import contextmanager
from unittest import mock

from tests.simulator.simulation import Simulation, simulate


def play(script, size=2, only=""):
    """Run `script(sim, *hosts)` in place of the random work. The usual checks follow it."""
    with mock.patch.object(Simulation, "_work", lambda sim: script(sim, *sim.hosts)):
        simulate(0, size=size, only=[only])


@contextmanager
def cut_off(sim, host):
    sim.network.cuts |= {pair for other in sim.hosts for pair in ((host, other), (other, host))}
    yield
    sim.network.heal()


async def bodies(host, me):
    """A session's unacked mail, without showing it."""
    return [each.body for each in (await host.call("inbox", me=me, peek=True)).messages]
