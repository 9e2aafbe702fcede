"""The corners of Claude Code: /clear, resume, subagents, dialogs, containers and the plugin."""

import json
import sys

import pytest

from swb.system import assets
from tests.harnesses.container import contained
from tests.harnesses.programs import PROGRAMS
from tests.harnesses.sandbox import Terminal, until
from tests.mock_models import Reply

# Its MCP child is stopped first, so that it lives on. Only the sandbox's own pids are touched.
KILL_AND_REUSE_PID = """
import os, pathlib, psutil, sys
claude = psutil.Process(int(sys.argv[1]))
for child in claude.children():
    child.suspend()
claude.kill()
claude.wait()
for attempt in range(100):
    pathlib.Path("/proc/sys/kernel/ns_last_pid").write_text(str(claude.pid - 1))
    if (pid := os.fork()) == 0:
        os.execlp("sleep", "sleep", "600")
    if pid == claude.pid:
        pathlib.Path("reused").touch()
        break
"""


def test_the_session_keeps_its_mailbox_through_its_life(desk):
    claude, models = desk.install("claude"), desk.models
    terminal = desk.open("claude")
    desk.prompt(terminal, "hello")
    first = desk.session(activity="idle", wakeable=True)
    desk.host.call("claim", me=first["agent_id"], subject="ENG-7")
    desk.wait_for_state(desk.send("a first wake"), "shown")
    models.wait_for("| a first wake")

    desk.session(activity="idle")
    terminal.submit("/clear")
    until(lambda: desk.session()["agent_id"] != first["agent_id"], "the id did not change")
    models.script(Reply(calls=[claude.tool("send", to="peer", body="after clear")]))
    assert "no prompt yet" in desk.send("to the old id", to=first["agent_id"])["warning"]
    terminal.submit("a fresh start")
    assert "ENG-7" in models.wait_for("| to the old id").text
    assert desk.peer_inbox()[0]["from"] == desk.session(name="project")["agent_id"]

    desk.session(activity="idle")
    terminal.submit("/compact")
    terminal.wait_for("Compacted")
    terminal.submit("after compaction")
    recap = models.wait_for("after compaction").text
    assert "unanswered mail" in recap and "ENG-7" in recap and "You are project@alpha" in recap

    killed = desk.session(activity="idle")["agent_id"]
    desk.account.start(sys.executable, "-c", KILL_AND_REUSE_PID, killed.split(":")[2])
    until((desk.account.project / "reused").exists, "no process got the pid")
    until(lambda: not desk.roster(), desk.roster)
    assert desk.send("while it was dead")["recipient_state"] == "gone"
    terminal = desk.open("claude", *claude.interactive, "--continue")
    desk.session(not_wakeable_because="it has had no prompt yet")
    terminal.submit("carry on")
    assert models.wait_for("| while it was dead").text.count("| while it was dead") == 1
    assert desk.session(name="project")["agent_id"].endswith(killed.rpartition(":")[2])


@pytest.mark.long
@pytest.mark.parametrize("place", ["host", "container"])
def test_a_wake_does_not_pass_the_dialog_of_bypass_mode(desk, place):
    desk.install("claude")
    settings = json.loads(desk.read(".claude/settings.json"))
    settings["skipDangerousModePermissionPrompt"] = True
    desk.account.write(".claude/settings.json", json.dumps(settings))
    desk.account.env["IS_SANDBOX"] = "1"  # Or it refuses this mode to root.
    command = ["claude", "--dangerously-skip-permissions"]
    terminal = Terminal(desk.account, *(command if place == "host" else contained(desk, *command)))
    terminal.wait_for("bypass permissions on")
    desk.prompt(terminal, "hello")
    desk.session(activity="idle", wakeable=True)
    message = desk.send("let me in")
    terminal.wait_for("Deliver")
    assert len(desk.models.requests) == 1
    desk.wait_for_state(message, "arrived")


@pytest.mark.long
def test_without_an_inbox_socket_a_waiting_hook_wakes_it(desk):
    desk.install("claude")
    settings = desk.read(".claude/settings.json")
    unset = '"command": "unset CLAUDE_CODE_MESSAGING_SOCKET; '
    desk.account.write(".claude/settings.json", settings.replace('"command": "', unset))
    config = json.loads(desk.read(".claude.json"))
    server = config["mcpServers"]["swb"]
    server["args"] = ["-u", "CLAUDE_CODE_MESSAGING_SOCKET", server["command"], *server["args"]]
    server["command"] = "env"
    desk.account.write(".claude.json", json.dumps(config))
    desk.prompt(desk.open("claude"), "hello")
    for body in ("first wake", "second wake"):
        desk.session(activity="idle", wakeable=True)
        desk.send(body)
        text = desk.models.wait_for(f"| {body}").text
        assert "hook blocking error" in text and text.count("| first wake") == 1


@pytest.mark.long
def test_the_plugin_works_in_place_of_install(desk):
    desk.install("claude")
    desk.account.run("swb", "uninstall", "claude")
    # With the flag but no login, channel events vanish, and the inbox socket has to take over.
    flags = ["--plugin-dir", assets.folder("hooks"), "--channels", "server:swb"]
    desk.prompt(desk.open("claude", *PROGRAMS["claude"].interactive, *flags), "hello")
    desk.session(activity="idle", wakeable=True)
    desk.send("by way of the plugin")
    assert desk.models.wait_for("| by way of the plugin").text.count("| by way of") == 1
    assert "ok   claude: wired by the plugin" in desk.doctor()


@pytest.mark.long
def test_it_starts_agentd_and_is_woken_after_a_restart(desk):
    desk.install("claude")
    stop_agentd = ["sh", "-c", "kill -9 $(cat ~/.local/state/swb/agentd.lock)"]
    desk.account.run(*stop_agentd)
    desk.host.process.wait()
    terminal = desk.open("claude")
    until(lambda: "ok   agentd" in desk.doctor(), desk.doctor)
    desk.prompt(terminal, "hello")
    desk.session(wakeable=True)
    desk.account.run(*stop_agentd)
    desk.host.process = None
    desk.host.start()
    desk.send("after the restart")
    desk.models.wait_for("| after the restart")
