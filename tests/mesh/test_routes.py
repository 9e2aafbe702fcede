"""Relays, cuts and removal, with nftables between real daemons."""

import sys

import pytest

from swb.machine import scratch
from swb.machine.scratch import wait_until
from swb.protocol.errors import Conflict, Forbidden, Unreachable
from tests.mesh.conftest import bodies, deliver, join, row, sessions, start


def chain(site):
    """alpha - bravo - charlie, where the two ends can't connect."""
    alpha, bravo, charlie = start(*site.lan("alpha", "bravo", "charlie"))
    alpha.net.cut(charlie.net)
    scratch.join(alpha, bravo)
    scratch.join(bravo, charlie)
    wait_until(lambda: len(alpha.call("hosts")["hosts"]) == 3)
    wait_until(lambda: row(alpha, "charlie").get("route") == "via bravo")
    return alpha, bravo, charlie


def peer(host, agent):
    return next(p for p in host.call("peers", all=True)["peers"] if p["agent_id"] == agent)


def test_mail_presence_and_claims_pass_through_a_relay(site):
    alpha, bravo, charlie = chain(site)
    one, three = sessions(alpha, charlie)
    deliver(alpha, one, charlie, three, "there")
    deliver(charlie, three, alpha, one, "and back")
    wait_until(lambda: peer(alpha, three)["state"] == "live")

    won = alpha.call("claim", me=one, subject="ENG-7", exclusive=True)
    assert (won["outcome"], won["certainty"]) == ("recorded", "confirmed")
    assert charlie.call("claim", me=three, subject="ENG-7", exclusive=True)["outcome"] == "refused"

    shown = {"address", "round_trip_ms", "lag", "clock_skew_ms", "version", "last_contact"}
    wait_until(lambda: row(alpha, "charlie").keys() >= {*shown, "problem"})
    assert row(alpha, "charlie")["problem"] == "10.0.0.3:7781: no answer"
    for host in (alpha, bravo):
        assert host.call("hosts")["broken_links"] == [["alpha", "charlie"]]

    bravo.stop()
    wait_until(lambda: peer(alpha, three)["state"] == "unreachable")


def test_hosts_that_cannot_be_dialed_meet_at_one_that_can(site):
    server, laptop, desktop = start(*site.lan("server", "laptop", "desktop"))
    for host in (laptop, desktop):
        host.net.refuse_calls()
        scratch.join(server, host)
    one, two = sessions(laptop, desktop)
    server.stop()
    server.start()
    deliver(laptop, one, desktop, two, "both behind NAT")
    wait_until(lambda: row(laptop, "desktop").get("route") == "via server")


def test_a_silent_cut_is_noticed_and_mail_waits_for_the_network(site):
    alpha, bravo = join(*site.lan("alpha", "bravo"))
    one, two = sessions(alpha, bravo)
    alpha.net.cut(bravo.net)
    sent = alpha.call("send", from_=one, to=two, body="during the cut")
    wait_until(lambda: not row(alpha, "bravo")["connected"])
    assert alpha.call("status", msg_id=sent["msg_id"])["state"] == "stored"

    last = row(alpha, "bravo")
    assert last["lag"] > 0 and last["problem"]
    alpha.stop()
    assert row(alpha.start(), "bravo")["last_contact"] == last["last_contact"]

    alpha.net.heal()
    bravo.net.heal()
    wait_until(lambda: bodies(bravo, two) == ["during the cut"])
    wait_until(lambda: row(alpha, "bravo")["lag"] == 0)


def test_a_removed_host_can_neither_connect_nor_get_records_in_by_relay(site):
    alpha, bravo, charlie = chain(site)
    one, two, three = sessions(alpha, bravo, charlie)
    deliver(charlie, three, alpha, one, "while a member")
    unused = charlie.call("invite")["code"]
    charlie.stop()  # So that it never hears, and goes on as if it were a member.
    alpha.call("host_remove", name="charlie")
    wait_until(lambda: len(bravo.call("hosts")["hosts"]) == 2)
    charlie.start()
    wait_until(lambda: "was removed" in row(charlie, "bravo").get("problem", ""))
    alpha.net.heal()
    charlie.net.heal()
    wait_until(lambda: "was removed" in row(charlie, "alpha").get("problem", ""))
    with pytest.raises(Forbidden, match="was removed"):
        charlie.call("join", code=alpha.call("invite")["code"])

    # The removed host brings in a relay of its own, which the others must not believe.
    delta = site.add("delta", "10.0.0.4").start()
    delta.call("join", code=unused)
    with pytest.raises(Conflict, match="no longer in its mesh"):
        charlie.call("send", from_=three, to=one, body="after removal")
    charlie.call("doc_put", me=three, name="smuggled", text="after removal")
    wait_until(lambda: "doesn't know delta" in row(delta, "alpha").get("problem", ""))
    deliver(bravo, two, alpha, one, "still a member")
    assert bodies(alpha, one) == ["while a member", "still a member"]
    assert alpha.call("docs", all=True)["docs"] == []
    assert [host["name"] for host in alpha.call("hosts")["hosts"]] == ["alpha", "bravo"]


def test_the_first_host_can_leave_and_nothing_is_lost(mesh):
    alpha, bravo, charlie = mesh.joined("alpha", "bravo", "charlie")
    one, two, three = sessions(alpha, bravo, charlie)
    charlie.stop()
    alpha.call("send", from_=one, to=three, body="goodbye")
    assert "has left" in alpha.call("host_leave")["hosts"][0]["problem"]
    with pytest.raises(Conflict, match="new state folder"):
        alpha.call("invite")
    alpha.stop()

    charlie.start()
    wait_until(lambda: bodies(charlie, three) == ["goodbye"])
    delta = mesh.add("delta").start()
    scratch.join(charlie, delta)
    (four,) = sessions(delta)
    bravo.wait_to_know(four)
    deliver(bravo, two, delta, four, "welcome")
    assert {host["name"] for host in delta.call("hosts")["hosts"]} == {"bravo", "charlie", "delta"}


def test_leaving_is_refused_while_nobody_would_hear_of_it(mesh):
    alpha, bravo = mesh.joined("alpha", "bravo")
    bravo.stop()
    wait_until(lambda: not alpha.linked())
    with pytest.raises(Unreachable, match="swb hosts remove alpha"):
        alpha.call("host_leave")
    scratch.wait_linked(alpha, bravo.start())


def test_public_addresses_are_ignored_until_allowed(site):
    # Both are the namespaces' own addresses, with no route out.
    alpha = site.add("alpha", "192.0.0.9", SWB_MESH_LISTEN="192.0.0.9:7781")
    bravo = site.add("bravo", "192.0.0.10", SWB_MESH_LISTEN="off")
    start(alpha, bravo)
    code = alpha.call("invite")["code"]
    with pytest.raises(Unreachable):
        bravo.call("join", code=code)
    alpha.stop()
    alpha.env["SWB_MESH_ALLOW_PUBLIC"] = "true"
    alpha.start()
    bravo.call("join", code=code)
    scratch.wait_linked(alpha, bravo)


def test_a_wrong_clock_is_reported(mesh):
    alpha, bravo = mesh.add("alpha"), mesh.add("bravo")
    prelude = "import time; now = time.time_ns; time.time_ns = lambda: now() + 7200 * 10**9"
    bravo.command = [
        sys.executable,
        "-c",
        f"{prelude}; from swb.__main__ import main; main()",
        "serve",
    ]
    join(bravo, alpha)
    wait_until(lambda: "s ahead of this host's" in row(alpha, "bravo").get("problem", ""))
    assert row(alpha, "bravo")["clock_skew_ms"] == pytest.approx(7_200_000, rel=0.01)
