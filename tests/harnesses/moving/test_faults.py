"""A crash or a cut link at the worst moment: after the offer, and before the decision."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from swb.machine.scratch import wait_linked, wait_until
from swb.protocol.errors import DaemonFailed, SwbError, Unreachable
from tests.harnesses.moving.conftest import began, behave, is_running, live, operator
from tests.helpers import bodies

pytestmark = pytest.mark.long


@contextmanager
def in_doubt(server, session, error):
    behave(server, "slow")
    with ThreadPoolExecutor() as pool:
        moving = pool.submit(session.move)
        began(server)
        yield
        with pytest.raises(error):
            moving.result()


def holders(host, subject):
    return [claim["holder"] for claim in host.call("claims", subject=subject)["claims"]]


def test_the_target_dies_so_the_original_is_held_and_then_goes_on(laptop, server, session):
    laptop.call("claim", me=session.id, subject="ENG-1")
    with in_doubt(server, session, Unreachable):
        server.kill()
    laptop.kill()
    laptop.start()
    assert session.output("UserPromptSubmit", prompt="hello?")["decision"] == "block"
    edit = session.output("PreToolUse", tool_input={"file_path": "a.txt"})
    assert edit["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert session.output("PostToolBatch")["continue"] is False
    assert is_running(began(server)["pid"])  # tmux has outlived agentd.
    server.start()
    wait_until(session.is_as_it_was, "the session to go on")
    assert not is_running(began(server)["pid"])
    assert holders(server, "ENG-1") == [session.id]


@pytest.mark.parametrize("original", ["runs", "quits"])
def test_the_source_dies_and_the_target_decides_alone(laptop, server, session, original):
    subject = f"T-{session.process.pid}"
    laptop.call("claim", me=session.id, subject=subject, exclusive=True)
    task = laptop.call("task_create", me=session.id, title="Work")["task_id"]
    laptop.call("task_take", me=session.id, task_id=task)
    laptop.call("send", from_=operator(laptop), to=session.name, body="before")
    with in_doubt(server, session, DaemonFailed):
        if original == "quits":
            session.run("SessionEnd")
            session.process.kill()
        laptop.kill()
    behave(server, "")
    wait_until(lambda: holders(server, subject) != [session.id], "the decision")
    (new,) = holders(server, subject)
    assert new in live(server)
    assert session.id not in live(server)
    server.call("send", from_=operator(server), to=f"{session.name}@laptop", body="after")
    assert bodies(server, new) == ["after"]
    laptop.start()
    assert session.process.wait(60)
    wait_until(lambda: "before" in bodies(server, new), "the earlier mail")
    assert server.call("task_update", me=new, task_id=task, status="completed")
    assert holders(laptop, subject) == [new]


def test_a_target_that_dies_before_the_offer_holds_nothing_up(laptop, server, session):
    session.run("UserPromptSubmit", prompt="work")
    with ThreadPoolExecutor() as pool:
        moving = pool.submit(session.move)
        wait_until(lambda: "End your turn" in session.context("PostToolBatch"))
        server.stop(signal.SIGKILL)
        session.run("Stop")
        with pytest.raises(Unreachable):
            moving.result()
    wait_until(lambda: "Carry on" in "".join(bodies(laptop, session.id)), "the notice")
    assert session.is_as_it_was()
    wait_linked(laptop, server.start())


@pytest.mark.parametrize(("present", "missing"), [("git", "tmux"), ("tmux", "git")])
def test_a_missing_program_is_named(laptop, server, session, present, missing, monkeypatch):
    folder = server.home / f"only-{present}"
    folder.mkdir()
    (folder / present).symlink_to(shutil.which(present))
    if missing == "git":  # It is looked for in its usual places too.
        (folder / "git").write_text("#!/bin/sh\nexit 127\n")
        (folder / "git").chmod(0o755)
    server.stop()
    with monkeypatch.context() as patch:
        patch.setitem(server.env, "PATH", str(folder))
        wait_linked(laptop, server.start())
    with pytest.raises(SwbError, match=f"On server: .*{missing}"):
        session.move()
    assert session.is_as_it_was()
    server.stop()
    wait_linked(laptop, server.start())
