import re

from swb.machine import host_checks
from tests.harnesses.fakes import Hooks, send, state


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


def test_an_empty_group_among_codexs_hooks_hides_no_trust(mesh):
    host = mesh.add("patient", PATH="/usr/bin:/bin")
    (codex := host.home / ".codex").mkdir()
    (codex / "hooks.json").write_text('{"hooks": {"UserPromptSubmit": [{"hooks": []}]}}')
    trusted = f'[hooks.state."{codex}/hooks.json:user_prompt_submit:1:0"]\ntrusted_hash = "x"\n'
    (codex / "config.toml").write_text(trusted)
    host.swb("install", "codex")
    assert doctor(host)["codex"].startswith("ok wired")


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
