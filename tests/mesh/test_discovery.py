"""Members find each other again, by real mDNS on a bridge and by name on a tailnet.

`python -m tests.mesh.timings` measures how soon.
"""

import subprocess
import sys

from swb.machine import scratch
from swb.machine.scratch import wait_until
from tests.mesh.conftest import deliver, join, row, sessions, start
from tests.netns import TAILNET_SUFFIX, Tailnet

OVERHEAR = """
import socket, sys
ear = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
ear.bind(("", 5353))
group = socket.inet_aton("224.0.0.251") + socket.inet_aton(sys.argv[1])
ear.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
print("listening", flush=True)
while True:
    print(ear.recv(9000).hex(), flush=True)
"""


def is_linked_at(host, name, address):
    found = row(host, name)
    return found.get("route") == "direct" and found["address"] == f"{address}:7781"


def on_tailnet(site, *names):
    hosts = site.lan(*names)
    addresses = {host.net: f"100.64.0.{n}" for n, host in enumerate(hosts, 1)}
    return Tailnet(site.network, addresses), *hosts


def test_members_meet_by_mdns_after_every_address_has_changed(site):
    ear = site.network.host("ear", "10.0.0.200")
    overhearing = ear.spawn(sys.executable, "-c", OVERHEAR, ear.address, stdout=subprocess.PIPE)
    overhearing.stdout.readline()
    alpha, bravo = join(*site.lan("alpha", "bravo"))
    one, two = sessions(alpha, bravo)

    alpha.net.move("10.0.0.101")
    bravo.net.move("10.0.0.102")
    deliver(alpha, one, bravo, two, "found you")
    wait_until(lambda: is_linked_at(alpha, "bravo", "10.0.0.102"))

    overhearing.kill()
    overheard = bytes.fromhex(overhearing.communicate()[0].decode())
    assert b"_swb" in overheard
    for secret in ("alpha", "bravo", *(host["id"] for host in alpha.call("hosts")["hosts"])):
        assert secret.encode() not in overheard


def test_a_host_that_has_neither_invited_nor_joined_opens_no_port(site):
    (alpha,) = start(*site.lan("alpha", SWB_LISTEN="off"))
    assert alpha.net.run("ss", "-Hltun") == ""
    alpha.call("invite")
    wait_until(lambda: all(p in alpha.net.run("ss", "-Hltun") for p in (":7781", ":5353")))


def test_members_join_talk_and_meet_again_on_a_tailnet(site):
    tailnet, alpha, bravo = on_tailnet(site, "alpha", "bravo")
    join(alpha, bravo)
    one, two = sessions(alpha, bravo)
    assert is_linked_at(bravo, "alpha", "100.64.0.1")
    assert f"alpha.{TAILNET_SUFFIX}:7781" in (bravo.state_dir / "members.json").read_text()

    tailnet.assign({alpha.net: "100.64.1.1", bravo.net: "100.64.1.2"})
    deliver(alpha, one, bravo, two, "by name")

    names = {alpha.net: "alpha-1", bravo.net: "bravo-1"}
    tailnet.assign({alpha.net: "100.64.2.1", bravo.net: "100.64.2.2"}, names)
    deliver(bravo, two, alpha, one, "by probing")
    wait_until(lambda: is_linked_at(alpha, "bravo", "100.64.2.2"))


def test_magicdns_alone_is_enough_where_the_command_is_missing(site):
    tailnet, alpha, bravo = on_tailnet(site, "alpha", "bravo")
    join(alpha, bravo)
    one, two = sessions(alpha, bravo)
    alpha.stop()
    bravo.stop()
    tailnet.assign({alpha.net: "100.64.1.1", bravo.net: "100.64.1.2"})
    for host in (alpha, bravo):
        (host.net.bin / "tailscale").unlink()
    start(alpha, bravo)
    deliver(alpha, one, bravo, two, "by DNS")


def test_a_host_joins_in_once_a_late_tailscale_is_up(site):
    tailnet, alpha, bravo = on_tailnet(site, "alpha", "bravo")
    bravo.env["SWB_MESH_LISTEN"] = "100.64.0.2:7781"
    join(alpha, bravo)
    bravo.stop()
    tailnet.log_out(bravo.net)

    bravo.start()
    assert "Can't listen at 100.64.0.2:7781" in row(bravo, "bravo")["problem"]
    tailnet.assign({bravo.net: "100.64.0.2"})
    scratch.wait_linked(alpha, bravo)
    wait_until(lambda: row(bravo, "bravo").get("address") == "100.64.0.2:7781")
    assert "problem" not in row(bravo, "bravo")


def test_a_host_in_userspace_mode_dials_through_tailscale(site):
    tailnet, alpha, doorway = on_tailnet(site, "alpha", "boxed")
    # As in a container, agentd has only loopback. Its `tailscale` alone reaches the tailnet.
    boxed = site.add("boxed")
    tailnet.lend(doorway.net, boxed.net)
    join(alpha, boxed)
    one, two = sessions(alpha, boxed)
    deliver(boxed, two, alpha, one, "through the tunnel")

    alpha.stop()
    alpha.start()
    deliver(alpha, one, boxed, two, "and again")
