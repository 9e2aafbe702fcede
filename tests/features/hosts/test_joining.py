"""Invites and joins."""

import time

import pytest

from swb.machine.scratch import wait_linked
from swb.protocol import errors
from tests.helpers import bodies, wait_for_state


def test_joining_says_why_it_failed(mesh):
    hosts = [mesh.add(name) for name in ("alpha", "bravo", "Alpha", "other")]
    for host in hosts:
        host.launch()
    alpha, bravo, namesake, other = (host.start() for host in hosts)

    def refusal(host, code):
        with pytest.raises(errors.SwbError) as raised:
            host.call("join", code=code)
        return str(raised.value)

    assert not (alpha.state_dir / "mesh.port").exists(), "the port opens with the first invite"
    stale, code = alpha.call("invite", minutes=0.0001)["code"], alpha.call("invite")["code"]
    time.sleep(0.02)
    assert "expired" in refusal(bravo, stale)
    assert "whole invite code" in refusal(bravo, code[:-9])
    assert "made that invite" in refusal(alpha, code)
    assert "is taken" in refusal(namesake, code)
    # As a terminal wraps it, and a person copies it.
    joined = bravo.call("join", code=f' "{code[:70]}\r\n{code[70:].upper()}" ')
    assert [(h["name"], h["connected"]) for h in joined["hosts"]] == [
        ("bravo", True),
        ("alpha", True),
    ]
    assert "already used by bravo" in refusal(other, code)
    assert "already in another mesh" in refusal(bravo, other.call("invite")["code"])
    code = alpha.call("invite")["code"]
    alpha.stop()
    assert "unreachable" in refusal(other, code)
    alpha.start()
    other.call("join", code=code)
    wait_linked(alpha, bravo, other)


def test_what_a_host_wrote_before_joining_reaches_the_mesh(mesh):
    alpha, bravo = mesh.add("alpha").start(), mesh.add("bravo").start()
    early = bravo.register("early")
    bravo.call("join", code=alpha.call("invite")["code"])
    alpha.wait_to_know(early)
    wait_for_state(
        alpha, alpha.call("send", from_="operator", to="early", body="hi")["msg_id"], "arrived"
    )
    assert bodies(bravo, early) == ["hi"]
