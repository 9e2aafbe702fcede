"""Cursor's CLI can't be run without an account. A stand-in runs what `swb install` wrote, with the
payloads of Cursor's documentation, inside the wrapping shells that its users report.
"""

import json
import os
import subprocess
import sys

import pytest

from swb.harnesses.shared.approved import TOOLS
from swb.machine.scratch import wait_until
from tests.harnesses.fakes import send, state, wait_for_state

pytestmark = pytest.mark.long

# Runs each line's command as a child, and prints its status and its output.
STAND_IN = """
import json, subprocess, sys
for line in sys.stdin:
    command, given, env = json.loads(line)
    done = subprocess.run(command, input=given, env=env, capture_output=True, text=True)
    print(json.dumps([done.returncode, done.stdout]), flush=True)
"""


@pytest.fixture(scope="module")
def host(solo):
    assert solo.swb("install", "cursor", "claude").returncode == 0
    return solo


class Cursor:
    def __init__(self, host, process, project):
        self.host, self.process, self.project = host, process, project
        self.conversation = f"chat-{process.pid}"

    def settings(self, path):
        return json.loads((self.host.home / path).read_text())

    def run(self, command, given="", **env):
        print(
            json.dumps([command, given, self.host.env | env]), file=self.process.stdin, flush=True
        )
        return json.loads(self.process.stdout.readline())

    def run_hook(self, command, **fields):
        common = {"conversation_id": self.conversation, "cursor_version": "2026.10.22-27dcf5f"}
        payload = common | {"workspace_roots": [str(self.project)], "cwd": ""} | fields
        wrapped = ["sh", "-c", 'bash -c "$1"; exit $?', "--", command]
        return self.run(wrapped, json.dumps(payload))

    def hook(self, event, **fields):
        [hook] = self.settings(".cursor/hooks.json")["hooks"][event]
        status, output = self.run_hook(hook["command"], **fields)
        assert status == (event == "preToolUse" and not output)
        return json.loads(output or "{}")

    def call_tool(self, name, server=None, agent_id=None, **arguments):
        server = server or self.settings(".cursor/mcp.json")["mcpServers"]["swb"]
        env = {name: agent_id or value for name, value in server.get("env", {}).items()}
        hello = {"id": 0, "method": "initialize", "params": {"clientInfo": {"name": "Cursor"}}}
        call = {"id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        lines = f"{json.dumps(hello)}\n{json.dumps(call)}\n"
        _, output = self.run([server["command"], *server["args"]], lines, **env)
        return json.loads(json.loads(output.splitlines()[-1])["result"]["content"][0]["text"])

    def sessions(self):
        peers = self.host.call("peers", limit=1000)["peers"]
        mine = (f":{self.process.pid}:", self.conversation)
        return [peer for peer in peers if any(part in peer["agent_id"] for part in mine)]

    def begin(self):
        self.greeting = self.hook("sessionStart", session_id=self.conversation)
        self.hook("beforeSubmitPrompt", prompt="work")
        [session] = self.sessions()
        return session["agent_id"]


@pytest.fixture
def cursor(host, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True, env={"PATH": os.environ["PATH"]})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STAND_IN], **pipes) as process:
        yield Cursor(host, process, tmp_path)


def test_one_session_has_the_hooks_the_tools_and_the_shell(host, cursor):
    me = cursor.begin()
    assert me == f"cursor:solo:{cursor.process.pid}:{cursor.conversation}"
    assert "You are " in cursor.greeting["additional_context"]
    message = send(host, me, "mid-turn")
    assert cursor.hook("postToolUse", conversation_id="a-subagent", tool_name="Read") == {}
    assert "| mid-turn" in cursor.hook("postToolUse", tool_name="Shell")["additional_context"]
    wait_for_state(host, message, "shown")
    assert cursor.call_tool("send", to="operator", body="hello")["from"] == me
    _, shown = cursor.run(["swb", "whoami"], CURSOR_AGENT="1", CURSOR_CONVERSATION_ID="a-subagent")
    assert json.loads(shown)["agent_id"] == me

    send(host, me, "just too late")
    assert "| just too late" in cursor.hook("stop", status="completed")["followup_message"]
    assert cursor.hook("stop", status="completed") == {}
    [session] = cursor.sessions()
    assert (session["activity"], session["wakeable"]) == ("idle", False)
    cursor.hook("sessionEnd", reason="user_close")
    wait_until(lambda: not cursor.sessions())


@pytest.mark.parametrize(
    ("event", "fields"),
    [
        ("stop", {"status": "aborted"}),
        ("postToolUseFailure", {"is_interrupt": True}),
        ("postToolUseFailure", {"failure_type": "permission_denied"}),
    ],
)
def test_mail_does_not_continue_a_turn_that_its_person_stopped(host, cursor, event, fields):
    message = send(host, cursor.begin(), "go ahead")
    assert cursor.hook(event, **fields) == cursor.hook("stop", status="completed") == {}
    assert state(host, message) == "arrived"
    cursor.hook("beforeSubmitPrompt", prompt="carry on")
    assert cursor.hook("postToolUseFailure", is_interrupt=False) == {}
    assert "| go ahead" in cursor.hook("postToolUse")["additional_context"]


def test_an_edit_of_a_claimed_file_is_warned_of_and_never_approved(host, cursor):
    cursor.begin()
    owner = host.register("owner", cwd=str(cursor.project))
    host.call("claim", me=owner, subject="./taken.txt", exclusive=True, note="mid-rewrite")
    edit = {"tool_name": "Write", "tool_input": {"file_path": "taken.txt"}}
    assert cursor.hook("preToolUse", **edit) == {}
    assert "mid-rewrite" in cursor.hook("postToolUse", **edit)["additional_context"]


def test_claude_codes_wiring_makes_no_claude_session_of_it(cursor):
    me = cursor.begin()
    groups = cursor.settings(".claude/settings.json")["hooks"]["SessionStart"]
    commands = [hook["command"] for group in groups for hook in group["hooks"] if "command" in hook]
    assert commands
    for command in commands:
        assert cursor.run_hook(command, session_id=cursor.conversation) == [0, ""]
    server = cursor.settings(".claude.json")["mcpServers"]["swb"]
    assert cursor.call_tool("send", server, to="operator", body="hello")["from"] == me
    assert [session["agent_id"] for session in cursor.sessions()] == [me]


def test_the_editor_is_one_session_with_only_tools(cursor):
    assert cursor.hook("sessionStart", cursor_version="3.18.25") == {}
    sender = cursor.call_tool("send", to="operator", body="hello")["from"]
    assert [session["agent_id"] for session in cursor.sessions()] == [sender]


def test_a_workers_tools_act_as_the_worker(host, cursor):
    worker = host.register("hired", harness="worker")
    assert cursor.call_tool("send", agent_id=worker, to="operator", body="hi")["from"] == worker
    assert not cursor.sessions()


def test_only_swbs_tools_are_approved_in_the_file_that_it_reads(host, tmp_path):
    done = host.swb("install", "cursor", HOME=str(tmp_path), CURSOR_CONFIG_DIR=str(tmp_path / "c"))
    assert done.returncode == 0 and (tmp_path / ".cursor/hooks.json").exists()
    rules = json.loads((tmp_path / "c/cli-config.json").read_text())["permissions"]["allow"]
    assert rules == [f"Mcp(swb:{tool})" for tool in TOOLS]
