"""How soon the mesh recovers, in seconds: `python -m tests.mesh.timings [NAME...]`, as root."""

import sys
import time
from contextlib import contextmanager

from swb.machine.scratch import Mesh, wait_until
from tests.mesh.conftest import Site, bodies, deliver, join, row, sessions
from tests.mesh.test_discovery import on_tailnet
from tests.netns import Network


@contextmanager
def timed(what):
    started = time.monotonic()
    yield
    print(f"{time.monotonic() - started:5.2f}  {what}", flush=True)


def lan(site):
    alpha, bravo = join(*site.lan("alpha", "bravo"))
    one, two = sessions(alpha, bravo)
    for n in range(10, 20):
        time.sleep(1 + n / 10)  # To fall at each point of the daemons' one-second tick.
        with timed("both LAN addresses change, until mail arrives"):
            alpha.net.move(f"10.0.0.{n}")
            bravo.net.move(f"10.0.0.1{n}")
            deliver(alpha, one, bravo, two, f"move {n}")


def tailnet(site):
    net, alpha, bravo = on_tailnet(site, "alpha", "bravo")
    one, two = sessions(*join(alpha, bravo))
    for n in range(1, 6):
        time.sleep(2 + n / 5)
        with timed("both tailnet addresses change, until mail arrives"):
            net.assign({alpha.net: f"100.64.{n}.1", bravo.net: f"100.64.{n}.2"})
            deliver(alpha, one, bravo, two, f"move {n}")


def cuts(site, lengths_s=(1.5, 3.3, 6.5, 9)):
    alpha, bravo = join(*site.lan("alpha", "bravo"))
    one, two = sessions(alpha, bravo)
    for length_s in lengths_s:
        alpha.net.cut(bravo.net)
        back_at = time.monotonic() + length_s
        alpha.call("send", from_=one, to=two, body=(body := f"cut for {length_s} s"))
        if length_s > 15:
            with timed("a silent cut, until it is noticed"):
                wait_until(lambda: not row(alpha, "bravo")["connected"])
        time.sleep(max(0, back_at - time.monotonic()))
        with timed(f"the network returns after {length_s} s, until mail arrives"):
            alpha.net.heal()
            bravo.net.heal()
            wait_until(lambda: body in bodies(bravo, two))


def long_cuts(site):
    cuts(site, (15.2, 16.7))


if __name__ == "__main__":
    for scenario in (lan, tailnet, cuts, long_cuts):
        if scenario.__name__ in sys.argv or len(sys.argv) == 1:
            with Network() as network, Mesh() as mesh:
                scenario(Site(network, mesh))
