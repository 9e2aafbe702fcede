"""When a session is woken and when it isn't, with a socket standing for Claude Code's inbox."""

import json
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from swb.machine.scratch import wait_until
from swb.protocol.framing import framed_ids
from swb.thin.hook import DEADLINE_S
from tests.harnesses.fakes import HOOK, Hooks, send, state, wait_for_state


class Claude(Hooks):
    def __init__(self, host, prompted=True, **env):
        path = f"{host.home}/inbox-{time.monotonic_ns()}"
        self.inbox = socket.create_server(path, family=socket.AF_UNIX)
        super().__init__(host, CLAUDE_CODE_MESSAGING_SOCKET=path, **env)
        if prompted:
            self.take_first_turn()

    def wake_notice(self, timeout=60):
        self.inbox.settimeout(timeout)
        try:
            with self.inbox.accept()[0] as connection, connection.makefile() as lines:
                (line,) = lines
        except TimeoutError:
            return None
        return json.loads(line)["message"]["content"]

    def take_turn(self):
        return self.context("UserPromptSubmit", prompt=self.wake_notice())


def test_mail_at_any_instant_around_the_end_of_a_turn_wakes(solo):
    session, chance = Claude(solo), random.Random(7)
    with ThreadPoolExecutor() as threads:
        for _ in range(25):
            session.run("UserPromptSubmit", prompt="work")
            sending = threads.submit(send, solo, session.id, "around the end")
            time.sleep(chance.uniform(0, 0.006))
            session.run("Stop")
            assert framed_ids(session.take_turn()) == [sending.result()["msg_id"]]


def test_a_wake_notice_holds_no_peer_text_and_proves_nothing(solo):
    session = Claude(solo)
    message = send(solo, session.id, "secret plans")
    assert "secret" not in session.wake_notice()
    assert state(solo, message) == "arrived"


def test_a_burst_is_one_wake_and_mail_read_mid_turn_is_none(solo):
    session, sender = Claude(solo), solo.register("burster")
    burst = [send(solo, session.id, f"number {n}", from_=sender)["msg_id"] for n in range(45)]
    assert framed_ids(session.take_turn()) == burst
    later = [send(solo, session.id, f"later {n}", from_=sender)["msg_id"] for n in range(20)]
    assert framed_ids(session.context("PostToolBatch")) == later
    session.run("Stop")
    solo.call("ack", me=session.id, msg_id=burst[0])
    assert session.wake_notice(timeout=0.5) is None


def test_a_wake_notice_for_mail_that_was_read_meanwhile_starts_no_turn(solo):
    session = Claude(solo)
    send(solo, session.id, "hello")
    notice = session.wake_notice()
    solo.call("inbox", me=session.id)
    assert session.output("UserPromptSubmit", prompt=notice)["decision"] == "block"


@pytest.mark.parametrize("why", ["headless", "ended"])
def test_no_turn_starts_where_nobody_watches(solo, why):
    session = Claude(solo, CLAUDE_CODE_SESSION_ATTENDED="0" if why == "headless" else "1")
    if why == "ended":
        session.run("SessionEnd")
    send(solo, session.id, "anyone there?")
    assert session.wake_notice(timeout=0.5) is None


def test_the_budget_ends_a_ring_and_a_person_starts_it_again(mesh):
    host = mesh.add("ring", SWB_WAKE_BUDGET="2").start()
    ring = [Claude(host) for _ in range(3)]
    message = send(host, ring[0].id, "your turn", from_=ring[2].id)
    for turn in range(6):
        me, after = ring[turn % 3], ring[(turn + 1) % 3]
        assert framed_ids(me.take_turn()) == [message["msg_id"]]
        host.call("ack", me=me.id, msg_id=message["msg_id"])
        message = send(host, after.id, "your turn", from_=me.id)
        me.run("Stop")
    assert "wake budget spent" in message["warning"]
    assert "wake budget spent" in ring[0].entry()["not_wakeable_because"]
    assert ring[0].wake_notice(timeout=0.5) is None
    assert state(host, message) == "arrived"

    send(host, ring[1].id, "from a person", from_="operator")
    assert "from a person" in ring[1].take_turn()
    assert message["msg_id"] in ring[0].context("UserPromptSubmit", prompt="carry on")
    ring[0].wait_to_be(wakeable=True)


def test_a_person_gets_through_behind_any_amount_of_agents_mail(mesh):
    host = mesh.add("flooded", SWB_WAKE_BUDGET="1").start()
    session, chatty = Claude(host), host.register("chatty", harness="script")
    send(host, session.id, "spends the budget", from_=chatty)
    session.take_turn()
    session.run("Stop")
    for _ in range(110):
        send(host, session.id, "more", from_=chatty)
    send(host, session.id, "from a person", from_="operator")
    assert session.wake_notice(timeout=20)


def test_a_waiting_hook_is_released_by_mail_by_a_prompt_or_by_the_next(solo):
    session = Hooks(solo, "kimi").take_first_turn()
    with ThreadPoolExecutor() as threads:

        def park():
            parked = threads.submit(session.run, "Wait")
            session.wait_to_be(activity="idle", wakeable=True)
            return parked

        parked = park()
        session.run("UserPromptSubmit")
        assert parked.result(60) == ""
        both = [park(), threads.submit(session.run, "Wait")]
        assert both[0].result(60) == ""
        message = send(solo, session.id, "wake up")
        assert "| wake up" in both[1].result(60)
    wait_for_state(solo, message, "shown")

    # Kimi would drop a second wake in a row, and the mail with it.
    assert session.run("Wait", stop_hook_active=True) == ""
    assert "next turn" in send(solo, session.id, "again")["warning"]


@pytest.mark.parametrize("trouble", ["busy", "restarting"])
def test_a_waiting_hook_outlasts_an_agentd_that_is_in_trouble_as_it_starts(mesh, trouble):
    host = mesh.add("slow").start()
    session = Hooks(host, "kimi").take_first_turn()
    host.register("other")  # Once this is stored, so is the news that the session has had a prompt.
    host.process.send_signal(signal.SIGSTOP) if trouble == "busy" else host.kill()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*HOOK, "kimi", "Wait"], env=session.env, **pipes) as waiter:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                waiter.communicate(
                    session.payload(), DEADLINE_S + 0.4 if trouble == "busy" else 0.3
                )
            host.process.send_signal(signal.SIGCONT) if trouble == "busy" else host.start()
            send(host, session.id, "wake up")
            assert b"| wake up" in waiter.communicate(timeout=60)[0]
        finally:
            waiter.kill()


def test_a_session_is_wakeable_only_while_its_hook_waits(solo):
    session = Hooks(solo, "kimi").take_first_turn()
    send(solo, session.id, "wake up")
    assert "| wake up" in session.run("Wait")
    session.run("StopFailure")
    assert session.entry()["wakeable"] is False
    assert "can't be woken" in send(solo, session.id, "again")["warning"]


def test_no_hook_waits_in_a_headless_run(solo):
    assert Hooks(solo, CLAUDE_CODE_SESSION_ATTENDED="0").run("Wait") == ""


def test_mail_extends_a_gemini_turn_that_is_ending(solo):
    session = Hooks(solo, "gemini")
    send(solo, session.id, "one more thing")
    assert "| one more thing" in session.output("AfterAgent")["reason"]
    assert session.run("AfterAgent") == ""


def test_a_failed_wake_is_reported_and_tried_again(solo):
    session = Claude(solo)
    path = session.inbox.getsockname()
    session.inbox.close()
    send(solo, session.id, "hello")
    wait_until(lambda: "wake failed" in session.entry().get("not_wakeable_because", ""))
    (solo.home / path).unlink()
    session.inbox = socket.create_server(path, family=socket.AF_UNIX)
    assert "| hello" in session.take_turn()
