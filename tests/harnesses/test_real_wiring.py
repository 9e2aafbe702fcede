"""Real harnesses start what `swb install` wrote, where swb is not on PATH."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from swb import harnesses
from swb.harnesses.codex_trust import trust_in_hooks
from tests.mock_models import Reply

pytestmark = pytest.mark.long


def without_swb(path):
    folders = path.split(os.pathsep)
    return os.pathsep.join(each for each in folders if not Path(each, "swb").exists())


@pytest.mark.parametrize("name", ["claude", "codex", "opencode", "pi", "gemini", "kimi", "copilot"])
def test_a_desktop_s_harness_finds_swb_and_the_mesh_of_its_settings_folder(desk, name):
    account, harness = desk.account, harnesses.named(name)
    program = desk.install(name)
    variable, below = harness.folder_variable
    usual = account.home / harness.folder({}).relative_to(Path.home())
    shutil.copytree(usual, account.home / "moved" / below)
    if name == "claude":
        shutil.copy(account.home / ".claude.json", account.home / "moved")
    # Only the launcher knows which of two state folders to use.
    account.run("swb", "install", name, env={"SWB_STATE_DIR": str(account.home / "other")})
    account.env[variable] = str(account.home / "moved")
    account.run("swb", "install", name)

    desk.models.script(Reply(calls=[program.tool("send", to="peer", body="from a desktop")]))
    account.write(".bash_profile", "")
    # Some harnesses fill variables into their settings, where a shell would then read them as code.
    path = without_swb(account.env["PATH"]) + ":/$(touch ~/ran)"
    account.run(*program.headless, "write to the peer", env={"PATH": path})
    assert not (account.home / "ran").exists()
    assert "You are " in desk.models.wait_for("write to the peer").text
    assert [message["body"] for message in desk.peer_inbox()] == ["from a desktop"]


def ask_codex(account, method, **params):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    client = {"clientInfo": {"name": "test", "version": "1"}}
    with account.start("codex", "app-server", text=True, **pipes) as server:
        for number, (name, given) in enumerate([("initialize", client), (method, params)]):
            request = {"id": number, "method": name, "params": given}
            print(json.dumps(request), file=server.stdin, flush=True)
            answer = next(a for a in map(json.loads, server.stdout) if a.get("id") == number)
    return answer["result"]


def test_the_doctor_and_codex_agree_on_which_hooks_are_trusted(desk):
    account = desk.account
    desk.account.write(".codex/hooks.json", '{"hooks": {"UserPromptSubmit": [{"hooks": []}]}}')
    desk.install("codex")
    assert re.search("FAIL codex: .* not trusted", desk.doctor())

    def agreed():
        hooks = ask_codex(account, "hooks/list", cwds=[str(account.project)])["data"][0]["hooks"]
        theirs = sorted(hook["trustStatus"] == "trusted" for hook in hooks)
        assert sorted(trust_in_hooks(account.home / ".codex")) == theirs
        return theirs

    desk.open("codex")  # The remedy: it asks, and is told to trust them.
    assert all(agreed()) and "ok   codex" in desk.doctor()
    changed = desk.read(".codex/hooks.json").replace("|| true", "|| :", 1)
    account.write(".codex/hooks.json", changed)
    assert agreed().count(False) == 1
    assert re.search("FAIL codex: .* not trusted", desk.doctor())
    account.run("swb", "install", "codex")
    assert all(agreed())
