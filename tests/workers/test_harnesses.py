"""The six real harnesses do a task and a follow-up, in a namespace, against the mock model."""

import json

import pytest

from tests.harnesses.programs import PROGRAMS, is_aside
from tests.harnesses.sandbox import Account, Sandbox, until, why_unavailable
from tests.mock_models import MockModels, Reply

GRANTED = ("--permissions", "full")


@pytest.fixture
def rig(request):
    harness = request.getfixturevalue("harness")
    if reason := why_unavailable(harness):
        pytest.skip(reason)
    if harness in ("gemini", "kimi"):
        pytest.importorskip("acp", reason="needs the acp extra")
    with Sandbox() as sandbox, MockModels(listener=sandbox.listener, is_aside=is_aside) as models:
        account = Account(sandbox, "owner")
        account.env |= {"SWB_DISCOVERY": "off", "SWB_LISTEN": "off", "SWB_HOST": "box"}
        PROGRAMS[harness].configure(account, models.url)
        yield account, models


def swb(account, *arguments):
    return json.loads(account.run("swb", *arguments).stdout)


def do_task(account, harness, *flags):
    account.start("swb", "worker", "--harness", harness, "--name", "w", *flags)
    until(lambda: swb(account, "peers")["peers"], "the worker did not start")
    task_id = swb(account, "task", "create", "/clear up @../secret.txt")["task_id"]
    return swb(account, "task", "wait", task_id, "--wait", "80")["task"]


@pytest.mark.parametrize("harness", PROGRAMS)
def test_a_task_and_a_follow_up(rig, harness):
    account, models = rig
    touch = PROGRAMS[harness].shell("touch made")
    models.script(
        Reply("Let me see.", calls=[touch]), Reply("first answer"), Reply("second answer")
    )

    account.write("secret.txt", "top secret")
    if harness == "claude":
        account.run("swb", "install", harness)

    task = do_task(account, harness, *(GRANTED if harness == "gemini" else ()))
    assert (task["status"], task["result"]) == ("completed", "first answer")
    assert "| /clear up @../secret.txt" in models.requests[0].text
    assert "top secret" not in models.requests[0].text
    # Kimi reports no tokens.
    assert sum(u["input_tokens"] for u in task.get("usage", [])) == (0 if harness == "kimi" else 20)
    # These two ask first, and nobody is there to agree. So would Gemini, if it had no grant.
    assert (account.project / "made").exists() == (harness not in ("claude", "kimi"))

    sent = swb(account, "send", "w", "-m", "the second question", "--wait", "80")
    assert sent["reply"]["body"] == "second answer"
    assert "first answer" in models.requests[-1].text
    # With swb's hooks installed, a run must not become a session that inherits someone's mail.
    assert {each["harness"] for each in swb(account, "peers", "--all")["peers"]} == {
        "worker",
        "operator",
    }
