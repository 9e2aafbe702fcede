"""A harness is one module, and nothing else lists it or its variables."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import swb
from swb import harnesses
from swb.machine.scratch import wait_until
from swb.system import assets
from swb.system.environment import for_agentd
from tests.harnesses.fakes import send

DOCS = Path(__file__).parents[2] / "docs/new-harness.md"


def test_the_harness_in_the_docs_needs_only_its_module(mesh, tmp_path):
    package = shutil.copytree(Path(swb.__file__).parent, tmp_path / "swb")
    shutil.copytree(assets.folder("hooks"), package / "hooks", dirs_exist_ok=True)
    [module] = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.S)
    (package / "harnesses/acme.py").write_text(module)
    (tmp_path / "acme").write_text('#!/bin/sh\ncat >/dev/null; echo "ran with $1"\n')
    (tmp_path / "acme").chmod(0o755)
    host = mesh.add("box")
    host.env |= {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{host.env['PATH']}"}
    host.start()

    host.swb("install", "acme")
    installed = json.loads(Path(host.env["HOME"], ".acme/settings.json").read_text())
    assert installed["mcpServers"]["swb"]["args"][-1].endswith("swb channel acme")

    def hook(event):
        (handler,) = installed["hooks"][event][0]["hooks"]
        options = {"env": host.env | {"SWB_SESSION_PID": "0"}, "shell": True, "text": True}
        return subprocess.check_output(handler["command"], input='{"session_id": "one"}', **options)

    assert "You are" in hook("SessionStart")
    me = json.loads(host.swb("whoami", ACME_SESSION_ID="one").stdout)["agent_id"]
    assert me == "acme:box:0:one"
    send(host, me, "hello")
    assert "| hello" in hook("PostToolUse")
    assert "ok   acme: wired; last hook" in host.swb("doctor").stdout

    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", "swb", "worker", "--harness", "acme", "--name", "w"],
        env=host.env,
        cwd=tmp_path,
    )
    try:
        wait_until(lambda: "w" in [peer["name"] for peer in host.call("peers")["peers"]])
        assert send(host, "w", "go", wait_seconds=50)["reply"]["body"] == "ran with --print"
    finally:
        worker.terminate()
        worker.wait()


def test_every_variable_that_a_harness_declares_reaches_agentd_and_no_secret_does():
    declared = [
        name
        for each in harnesses.known().values()
        for name in (each.session_variable, each.pid_variable, each.shell_variable)
        if name
    ]
    secrets = ["CLAUDE_CODE_MESSAGING_TOKEN", "GEMINI_API_KEY", "OPENCODE_SERVER_PASSWORD"]
    others = ["SWB_TOKEN", "PIP_INDEX_URL", "HOME"]
    assert for_agentd(dict.fromkeys([*declared, *secrets, *others], "x")) == declared


def test_a_child_keeps_a_harness_s_settings_and_loses_its_session():
    settings = {"CODEX_HOME": "/codex", "GEMINI_API_KEY": "key", "SWB_STATE_DIR": "/state"}
    session = ["SWB_AGENT_ID", "CLAUDE_CODE_MESSAGING_TOKEN", "OPENCODE_SESSION_ID", "CLAUDECODE"]
    assert harnesses.without_session(settings | dict.fromkeys(session, "x")) == settings
