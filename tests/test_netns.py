"""The rig itself: a test of a partition proves nothing unless the cut really cuts."""

import sys

from tests.netns import TAILNET_SUFFIX, Network, Tailnet

KNOCK = """
import socket, sys
try:
    socket.create_connection((sys.argv[1], 9), timeout=float(sys.argv[2]))
except OSError as error:
    print(type(error).__name__)
"""


def reaches(host, address, timeout_s=20):
    """Nothing listens, so a refusal proves that packets pass both ways."""
    return (
        host.run(sys.executable, "-Sc", KNOCK, address, str(timeout_s)) == "ConnectionRefusedError"
    )


def test_firewall_rules_drop_what_they_say():
    with Network() as network:
        alpha, bravo = network.host("alpha", "10.0.0.1"), network.host("bravo", "10.0.0.2")
        alpha.cut(bravo)
        assert not reaches(alpha, bravo.address, 0.2)
        alpha.heal()
        bravo.heal()
        bravo.refuse_calls()
        assert reaches(bravo, alpha.address)
        assert not reaches(alpha, bravo.address, 0.2)


def test_tailnet_hosts_meet_only_through_the_tunnel():
    with Network() as network:
        alpha, bravo = network.host("alpha", "10.0.0.1"), network.host("bravo", "10.0.0.2")
        Tailnet(network, {alpha: "100.64.0.1", bravo: "100.64.0.2"})
        assert reaches(alpha, f"bravo.{TAILNET_SUFFIX}")
        assert not reaches(alpha, bravo.address, 0.2)
