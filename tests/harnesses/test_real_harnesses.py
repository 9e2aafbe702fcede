"""Each real harness, wired by `swb install`, judged by what reaches its model."""

import pytest

from tests.harnesses.programs import PROGRAMS
from tests.harnesses.sandbox import until
from tests.mock_models import Reply


def held_command(desk, program):
    """A shell command that runs until the test lets it finish."""
    started, go = desk.account.project / "started", desk.account.project / "go"
    script = "touch started; until [ -e go ]; do sleep 0.05; done; echo finished-$((6*7))\n"
    (desk.account.project / "held.sh").write_text(script)
    return program.shell("sh held.sh"), started, go


@pytest.mark.parametrize("harness", PROGRAMS)
def test_mail_reaches_a_terminal_busy_or_idle(desk, harness):
    program, models = desk.install(harness), desk.models
    terminal = desk.open(harness)

    # Busy: the mail comes at the next tool boundary, and the running command is left to finish.
    call, started, go = held_command(desk, program)
    models.script(Reply(calls=[call]), Reply(calls=[program.shell("swb send peer -m from-shell")]))
    terminal.submit("start work")
    assert "You are project@alpha" in models.wait_for("start work").text
    until(started.exists, lambda: terminal.screen)
    session = desk.session(activity="busy", project="project", branch="main")
    corrections = [desk.send(f"correction-{number}.") for number in range(20)]
    go.touch()
    after_tool = models.wait_for("finished-42").text
    assert [after_tool.count(f"| correction-{number}.") for number in range(20)] == [1] * 20
    desk.wait_for_state(corrections[-1], "shown")

    # The agent's own shell acts as the session.
    (from_shell,) = desk.peer_inbox()
    assert from_shell["from"] == session["agent_id"]
    desk.host.call("ack", me=desk.peer, msg_id=from_shell["msg_id"])

    # Idle, with a prompt half typed. The mail that was read mid-turn has caused no wake.
    wakeable = harness != "gemini"
    desk.session(activity="idle", wakeable=wakeable)
    terminal.type("half a thought")
    assert len(models.requests) == 3

    def reply(request):
        msg_id = request.text.rpartition("[mail ")[2][:26]
        return Reply(calls=[program.tool("reply", msg_id=msg_id, body="through the tool")])

    models.script(reply)
    question = desk.send("are you there?")
    if not wakeable:
        assert "next turn" in question["warning"]
        terminal.submit(" and the rest")
    assert models.wait_for("| are you there?") is models.requests[3]
    (answer,) = desk.peer_inbox()
    assert (answer["from"], answer["body"]) == (session["agent_id"], "through the tool")
    assert answer["in_reply_to"] == question["msg_id"]
    last = models.wait_for(lambda request: answer["msg_id"] in request.text).text
    assert last.count("| are you there?") == last.count("| correction-0.") == 1
    if wakeable:
        assert "half a thought" not in last
        terminal.wait_for("half a thought")


@pytest.mark.parametrize("harness", PROGRAMS)
def test_a_headless_run_registers_and_exits(desk, harness):
    program = desk.install(harness)
    desk.account.run(*program.headless, "one question")
    (request,) = desk.models.requests
    assert "You are project@alpha" in request.text
    until(lambda: not desk.roster(), desk.roster)
    everyone = desk.host.call("peers", all=True)["peers"]
    assert [peer["state"] for peer in everyone if peer["harness"] == harness] == ["gone"]
