"""Nothing that was answered is lost or repeated, whichever host is killed."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from swb.bench.mail import flood
from swb.machine.scratch import wait_linked, wait_until
from swb.protocol.errors import DaemonFailed
from tests.helpers import bodies, shared_tables, wait_for_state, wait_to_agree


def two_sessions(mesh, *others):
    hosts = mesh.joined("alpha", "bravo", *others, SWB_SEND_BURST="0")
    sessions = hosts[0].register("web"), hosts[1].register("api")
    for host in hosts:
        host.wait_to_know(*sessions)
    return hosts


def test_mail_for_an_unreachable_host_is_stored_and_each_later_state_waits_until_true(mesh):
    alpha, bravo = two_sessions(mesh)
    bravo.kill()
    wait_until(lambda: not alpha.linked())
    sent = alpha.call("send", from_="web", to="api", body="hello")
    assert (sent["state"], sent["recipient_state"]) == ("stored", "unreachable")
    assert alpha.call("status", msg_id=sent["msg_id"])["state"] == "stored"
    bravo.start()
    wait_for_state(alpha, sent["msg_id"], "arrived")
    assert bodies(bravo, "api") == ["hello"]
    wait_for_state(alpha, sent["msg_id"], "shown")


def test_a_killed_session_resumes_after_its_host_restarts_and_gets_all_its_mail(mesh):
    alpha, bravo = two_sessions(mesh)
    session = {"harness": "claude", "session_id": "long-lived", "name": "reader"}
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as harness:
        old_id = bravo.call("register", pid=harness.pid, **session)["agent_id"]
        alpha.wait_to_know(old_id)
        for body in "123":
            last = alpha.call("send", from_="web", to="reader", body=body)
        wait_for_state(alpha, last["msg_id"], "arrived")
        harness.kill()
    bravo.kill()
    alpha.call("send", from_="web", to="reader", body="4")
    bravo.start()
    wait_until(lambda: old_id not in [peer["agent_id"] for peer in alpha.call("peers")["peers"]])
    wait_for_state(alpha, alpha.call("send", from_="web", to=old_id, body="5")["msg_id"], "arrived")
    new_id = bravo.call("register", pid=0, **session)["agent_id"]
    assert new_id != old_id
    assert bodies(bravo, new_id) == list("12345")


def test_mail_arrives_from_a_third_host_when_its_sender_is_off(mesh):
    alpha, bravo, charlie = two_sessions(mesh, "charlie")
    bravo.kill()
    for body in "123":
        alpha.call("send", from_="web", to="api", body=body)
    wait_to_agree(alpha, charlie)
    alpha.kill()
    bravo.start()
    wait_until(lambda: len(bodies(bravo, "api")) >= 3)
    assert bodies(bravo, "api") == list("123")


def test_kill_9_in_a_burst_loses_no_answered_send_and_repeats_none(mesh):
    alpha, bravo = two_sessions(mesh)
    answered = {alpha.register(f"burst-{number}"): [] for number in range(4)}
    numbers = itertools.count()

    def burst(sender):
        for _ in range(100_000):
            body = f"{sender} {next(numbers)}"
            try:
                alpha.call("send", from_=sender, to="api", body=body)
            except DaemonFailed:
                return
            answered[sender].append(body)

    def wait_for_more():
        goal = sum(map(len, answered.values())) + 100
        wait_until(lambda: sum(map(len, answered.values())) >= goal)

    for first_victim in (alpha, bravo):
        with ThreadPoolExecutor(len(answered)) as pool:
            bursts = [pool.submit(burst, sender) for sender in answered]
            wait_for_more()
            first_victim.kill()
            if first_victim is bravo:
                wait_for_more()
                alpha.kill()
            assert [each.result() for each in bursts] == [None] * len(answered)
        wait_linked(alpha.start(), bravo.start())
    wait_to_agree(alpha, bravo)
    received = bodies(bravo, "api")
    assert len(received) == len(set(received))
    for sent in answered.values():
        assert [body for body in received if body in set(sent)] == sent


def test_hosts_that_both_wrote_while_apart_end_with_the_same_tables(mesh):
    alpha, bravo = two_sessions(mesh)
    first = alpha.call("send", from_="web", to="api", body="start")
    wait_for_state(alpha, first["msg_id"], "arrived")
    for here, away, me, to in [(alpha, bravo, "web", "api"), (bravo, alpha, "api", "web")]:
        away.kill()
        here.start().register(f"new-on-{here.name}")
        here.call("send", from_=me, to=to, body=f"from {me}", thread_id=first["thread_id"])
    assert shared_tables(alpha) != shared_tables(bravo)
    alpha.start()
    wait_to_agree(alpha, bravo)
    # Both took seq 2, and a page never splits a seq.
    threads = [
        host.call("thread", me="operator", thread_id=first["thread_id"], limit=2)["messages"]
        for host in (alpha, bravo)
    ]
    assert threads[0] == threads[1]
    assert [message["seq"] for message in threads[0]] == [1, 2, 2]


def test_following_a_thread_misses_nothing_when_a_reply_comes_late(mesh):
    alpha, bravo = two_sessions(mesh)
    thread = {"thread_id": alpha.call("send", from_="web", to="api", body="1")["thread_id"]}
    wait_to_agree(alpha, bravo)
    bravo.kill()
    for body in "2345":
        alpha.call("send", from_="web", to="api", body=body, **thread)
    alpha.kill()
    bravo.start().call("send", from_="api", to="web", body="late", **thread)
    wait_to_agree(alpha.start(), bravo)
    seen, after = set(), 0
    while (page := alpha.call("thread", me="web", limit=2, after=after, **thread))["messages"]:
        seen |= {message["body"] for message in page["messages"]}
        after = page["next_after"]
    assert seen == {*"12345", "late"}


def test_a_backlog_of_12000_stays_in_its_own_inbox_and_pages_in_order(mesh):
    host = mesh.add("solo", SWB_SEND_BURST="0").start()
    hoarder, other = host.register("hoarder"), host.register("other")
    flood(host, [(other, hoarder)] * 16, 12_000, "unread")
    host.call("send", from_=hoarder, to=other, body="just one")
    assert bodies(host, other) == ["just one"]
    assert len(host.call("inbox", me=hoarder)["messages"]) == 20
    assert len(bodies(host, hoarder)) == 12_000
