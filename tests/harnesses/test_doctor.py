import json
import re
import shutil
import signal
from pathlib import Path

import pytest

from swb import harnesses, settings
from swb.harnesses import claude
from swb.machine import agentd_service, host_checks, wiring_checks
from swb.system import installation, launcher
from tests.harnesses.fakes import Hooks, send, state
from tests.harnesses.test_install import visit


def doctor(host, *options, **env):
    done = host.swb("doctor", *options, **env)
    lines = [
        re.fullmatch(r"(ok|skip|FAIL) +(.+?): (.+)", line) for line in done.stdout.splitlines()
    ]
    assert lines and all(lines), done.stdout + done.stderr
    assert done.returncode == (3 if "FAIL" in [line[1] for line in lines] else 0)
    return {line[2]: f"{line[1]} {line[3]}" for line in lines}


def test_it_tells_not_wired_from_no_mail(mesh):
    host = mesh.add("patient", PATH="/usr/bin:/bin")
    assert doctor(host)["agentd"] == "FAIL agentd is not running. Start it with `swb up`."
    host.start()
    (host.home / ".claude").mkdir()
    assert doctor(host)["claude"].startswith("FAIL not wired. Run `swb install claude`")

    host.swb("install", "claude")
    inside = {"CLAUDE_CODE_SESSION_ID": "started-before-install"}
    assert doctor(host, **inside)["claude"].startswith("FAIL wired, but no hook of this session")

    session = Hooks(host)
    found = doctor(host, CLAUDE_CODE_SESSION_ID=session.session_id)
    assert found["claude"].startswith("ok wired") and found["mail"] == "ok no mail"
    assert doctor(host, **inside)["claude"].startswith("FAIL wired, but no hook of this session")

    message = send(host, session.id, "unread")
    host.swb("hook", "claude", "Stop", stdin="garbage")
    (host.home / ".claude/settings.json").write_text("{}")
    found = doctor(host, CLAUDE_CODE_SESSION_ID=session.session_id)
    assert found["mail"] == "ok 1 unacked, 1 not yet shown" and state(host, message) == "arrived"
    assert found["hooks"].startswith("FAIL the last one failed: claude Stop")
    assert found["claude"].startswith("FAIL") and "settings.json" in found["claude"]


def test_it_registers_a_stated_identity_only_when_asked(solo):
    stated = {"SWB_AGENT_ID": "script:solo:0:nightly"}
    assert doctor(solo, **stated)["session"].startswith("FAIL")
    assert "script:solo:0:nightly" in doctor(solo, "--register", **stated)["session"]


def edit(path, pattern, replacement):
    text, found = re.subn(pattern, replacement, path.read_text(), count=1)
    assert found
    path.write_text(text)


def drop_event(home):
    held = json.loads((home / ".claude/settings.json").read_text())
    del held["hooks"]["Stop"]
    (home / ".claude/settings.json").write_text(json.dumps(held))


BREAKAGES = {
    "doesn't start": lambda home: shutil.rmtree(launcher.folder(home)),
    "a hook in": lambda home: edit(home / ".claude/settings.json", "~/.local", "/gone/.local"),
    "missing from": drop_event,
}


@pytest.mark.long
def test_it_runs_what_is_wired_and_its_remedy_works(mesh):
    host = mesh.add("patient", PATH="/usr/bin:/bin").start()
    host.swb("install", "claude")
    for words, damage in BREAKAGES.items():
        damage(host.home)
        found = doctor(host)["claude"]
        assert found.startswith("FAIL") and words in found
        host.swb(*re.search(r"`swb (.*?)`", found)[1].split())
        assert doctor(host)["claude"].startswith("ok wired; no hook has run")
    assert "claude" not in str(host.call("peers", all=True)), "trying them out registers nobody"

    # These are the user's choice.
    shutil.rmtree(host.home / ".claude/skills")
    edit(host.home / ".claude/settings.json", r'"mcp__swb__send",', "")
    assert doctor(host)["claude"].startswith("ok wired")


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", "")
    for variable in ("SWB_STATE_DIR", *(h.folder_variable[0] for h in harnesses.known().values())):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(claude, "MANAGED_SETTINGS", home / "managed.json")
    return home


def verdict(home, name):
    chosen = settings.load({"SWB_STATE_DIR": str(home.parent / "state")})
    return next(each for each in wiring_checks.checks(chosen, None) if each.name == name)


@pytest.mark.parametrize("name", harnesses.known())
def test_it_passes_what_install_has_just_written(home, name):
    visit(home, name)
    found = verdict(home, name)
    assert "not trusted" in found.detail if name == "codex" else found.status == "ok", found
    assert not (home.parent / "state/agentd.log").exists(), "trying it out starts no agentd"


def test_it_sees_where_the_launcher_leads(home):
    visit(home, "claude")
    edit(launcher.path(home), "SWB_STATE_DIR=", "SWB_STATE_DIR=/another")
    assert "uses another state folder, /another" in verdict(home, "claude").detail

    visit(home, "claude")
    shutil.copytree(Path(installation.PACKAGES, "swb"), home / "copy/swb")
    other = launcher.load(home)
    other.installations[0].packages = str(home / "copy")
    launcher.save(other, home)
    assert f"starts another swb, in {home}/copy" in verdict(home, "claude").detail

    visit(home, "claude")
    assert verdict(home, "claude").status == "ok"


@pytest.mark.parametrize(
    ("name", "file", "pattern", "replacement", "words"),
    [
        ("claude", ".claude/settings.json", "{", '{"disableAllHooks": true,', "disableAllHooks"),
        ("claude", ".claude/settings.json", "{", "{ // mine", "comments"),
        ("claude", "managed.json", "{", '{"disableAllHooks": true', "managed.json"),
        ("claude", "managed.json", "{", '{"allowManagedHooksOnly": true', "ManagedHooksOnly"),
        ("copilot", ".copilot/settings.json", "{", '{"disableAllHooks": true', "disableAllHooks"),
        ("copilot", ".copilot/settings.json", "{", '{"disabledMcpServers": ["swb"]', "disabledMcp"),
        ("codex", ".codex/config.toml", r"\Z", "[features]\nhooks = false\n", "features.hooks"),
        ("codex", ".codex/config.toml", "command =", "enabled = false\ncommand =", "switched off"),
        ("gemini", ".gemini/settings.json", "{", '{"hooksConfig": {"enabled": false},', "hooksC"),
        ("gemini", ".gemini/settings.json", "{", '{"mcp": {"excluded": ["swb"]},', "excluded"),
    ],
)
def test_it_reads_the_settings_that_switch_wiring_off(
    home, name, file, pattern, replacement, words
):
    visit(home, name)
    if not (home / file).exists():
        (home / file).write_text("{}")
    edit(home / file, pattern, replacement)
    found = verdict(home, name)
    assert found.status == "FAIL" and words in found.detail + found.remedy


@pytest.mark.long
def test_the_remedies_for_agentd_and_for_a_failed_hook_work(mesh):
    host = mesh.add("patient", PATH="/usr/bin:/bin").start()

    def follow_remedy():
        for verb in re.findall(r"`swb (.*?)`", doctor(host)["agentd"]):
            assert host.swb(verb).returncode == 0
        assert doctor(host)["agentd"].startswith("ok")

    try:
        host.process.send_signal(signal.SIGSTOP)
        follow_remedy()
        host.swb("down")
        follow_remedy()
        host.swb("install", "claude")
        host.swb("hook", "claude", "Stop", stdin="garbage")
        assert doctor(host)["hooks"].startswith("FAIL")
        Hooks(host)
        assert doctor(host)["hooks"].startswith("ok")
    finally:
        agentd_service.end_agentd(host.state_dir)


@pytest.mark.long
def test_a_hook_that_ran_earlier_proves_nothing_now(mesh):
    host = mesh.add("patient", PATH="/usr/bin:/bin").start()
    host.swb("install", "claude", "codex")
    Hooks(host), Hooks(host, "codex")
    host.swb("hook", "claude", "Stop", stdin="garbage")
    host.swb("uninstall", "claude", "codex")
    host.swb("install", "codex")
    (host.home / ".claude").mkdir(exist_ok=True)
    found = doctor(host)
    assert found["claude"].startswith("skip not wired") and not found["hooks"].startswith("FAIL")
    assert found["codex"].startswith("FAIL wired, but its hooks are not trusted")
    Hooks(host, CLAUDE_PLUGIN_ROOT="/somewhere")
    assert doctor(host)["claude"].startswith("ok wired by the plugin")


def test_a_host_that_sleeps_is_no_failure_and_one_that_refuses_is():
    laptop = {"name": "laptop", "connected": False, "problem": "10.0.0.2:7781: no answer"}
    assert host_checks._member(laptop).status == "skip"
    assert host_checks._member(laptop | {"refused": True}).status == "FAIL"
