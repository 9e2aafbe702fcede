"""`swb install` and `uninstall`, on files as people keep them."""

import json
import re
import subprocess
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swb import harnesses
from swb.harnesses import claude
from swb.harnesses.install import jsonc
from swb.harnesses.install.entries import Launch
from swb.harnesses.install.installer import Installer
from swb.machine.scratch import Host
from swb.system import assets

USERS_FILES = {
    ".claude/settings.json": (
        '{\n    "model": "opus",\n    "hooks": {\n        "Stop": [{"hooks": [{"type": "command", '
        '"command": "say déjà"}]}],\n        "SessionStart": []\n    },\n'
        '    "permissions": {"allow": ["Bash(swb send *)"]}\n}\n'
    ),
    ".claude.json": '\ufeff{\r\n\t"mcpServers": {},\r\n\t"numStartups": 1e3\r\n}',
    ".codex/config.toml": (
        '# my settings\nmodel = "o"  # why\n\n[mcp_servers.mine]\ncommand = "x"\n\n'
        "# about projects\n[projects.a]\ntrust_level = 'trusted'\n"
    ),
    ".codex/hooks.json": "{}\n",
    ".config/opencode/opencode.jsonc": (
        '// mine\n{\n  "url": "http://x/*y*/", /* a */\n  "theme": "dark", // b\n}\n'
    ),
    ".gemini/settings.json": '{\n  "ui": {} // trailing\n}\n',
    ".kimi-code/config.toml": 'a = 1\r\n\r\n[[hooks]]\r\nevent = "Stop"\r\ncommand = "x"\r\n',
    ".junie/config.json": '{"a": 1}',
    ".junie/mcp/mcp.json": '{\r\n  "mixed": 1,\n  "line ends": 2\n}\r\n',
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "my home"))
    (tmp_path / "my home").mkdir()
    return tmp_path / "my home"


def write(home, files):
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_bytes(text.encode() if isinstance(text, str) else text)


def snapshot(home):
    return {
        str(path.relative_to(home)): (path.is_file() and path.read_bytes(), path.lstat().st_mode)
        for path in home.rglob("*")
    }


def visit(home, *names, remove=False, state="state"):
    installer, problems = Installer(home.parent / state, {"PATH": ""}), []
    for harness in installer.choose(names or harnesses.known()):
        changes, found = installer.plan(harness, remove=remove)
        problems += found
        for change in changes:
            installer.apply(change, remove=remove)
    return problems


@pytest.mark.parametrize("files", [{}, USERS_FILES], ids=["empty home", "user's files"])
def test_uninstall_restores_every_byte_and_both_can_be_repeated(home, files):
    write(home, files)
    before = snapshot(home)
    assert visit(home) == []
    installed = snapshot(home)
    assert all(installed[name] != before[name] for name in files)
    assert visit(home) == [] and snapshot(home) == installed
    for _ in range(2):
        assert visit(home, remove=True) == [] and snapshot(home) == before


def test_links_and_modes_stay(home):
    write(home, {"dotfiles/claude.json": "{}\n"})
    (home / "dotfiles/claude.json").chmod(0o640)
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").symlink_to("../dotfiles/claude.json")
    before = snapshot(home)
    visit(home, "claude")
    assert "hook.py" in (home / "dotfiles/claude.json").read_text()
    assert {name: snapshot(home)[name][1] for name in before} == {n: before[n][1] for n in before}
    visit(home, "claude", remove=True)
    assert snapshot(home) == before


def test_what_was_added_after_install_stays(home):
    visit(home, "claude", "codex")
    with (home / ".codex/config.toml").open("a") as file:
        file.write("\n# trust\n[hooks.state]\nkept = 1\n")
    config = json.loads((home / ".claude/settings.json").read_text())
    config["hooks"]["Stop"][0]["hooks"].append({"type": "command", "command": "mine"})
    (home / ".claude/settings.json").write_text(json.dumps(config))
    visit(home, "claude", "codex", remove=True)
    assert (home / ".codex/config.toml").read_text().strip() == "# trust\n[hooks.state]\nkept = 1"
    assert json.loads((home / ".claude/settings.json").read_text()) == {
        "hooks": {"Stop": [{"hooks": [{"type": "command", "command": "mine"}]}]}
    }


def test_a_users_own_hook_that_calls_an_swb_tool_stays(home):
    mine = {"hooks": [{"type": "mcp_tool", "server": "swb", "tool": "heartbeat"}]}
    write(home, {".claude/settings.json": json.dumps({"hooks": {"Stop": [mine]}})})
    before = snapshot(home)
    visit(home, "claude")
    assert mine in json.loads((home / ".claude/settings.json").read_text())["hooks"]["Stop"]
    visit(home, "claude", remove=True)
    assert snapshot(home) == before


def test_a_second_install_keeps_the_users_choices_in_our_server_entry(home):
    visit(home, "codex")
    config = home / ".codex/config.toml"
    stricter = config.read_text().replace('"approve"', '"prompt"', 1)
    config.write_text(edited := stricter.replace('["CODEX_HOME"', '["MINE", "CODEX_HOME"'))
    assert visit(home, "codex") == [] and config.read_text() == edited
    assert "MINE" in edited and '"prompt"' in edited


def test_going_back_to_the_usual_state_folder_leaves_no_trace_of_the_other(home):
    visit(home, state="elsewhere")
    assert visit(home, state=home / ".local/state/swb") == []
    assert [
        name for name, (text, _) in snapshot(home).items() if b"elsewhere" in (text or b"")
    ] == []


def test_uninstall_finds_opencodes_entry_after_a_second_config_appears(home):
    write(home, {".config/opencode/opencode.jsonc": "{}"})
    visit(home, "opencode")
    write(home, {".config/opencode/opencode.json": "{}"})
    visit(home, "opencode", remove=True)
    assert (home / ".config/opencode/opencode.jsonc").read_text() == "{}"


def test_a_moved_swb_replaces_its_entries(home):
    visit(home, state="old")
    visit(home, state="new")
    everything = b"".join(content or b"" for content, _ in snapshot(home).values())
    assert str(home.parent / "old").encode() not in everything
    assert (home / ".codex/hooks.json").read_text().count("codex SessionStart") == 1


@pytest.mark.parametrize(
    "text",
    [
        'mcp_servers = {mine = {command = "x"}}\n',
        'mcp_servers.mine.command = "x"\nmodel = "o"\n',
        '[mcp_servers.a]\ncommand = "x"\n[tui]\nb = 1\n[mcp_servers.c]\ncommand = "y"\n',
        '[mcp_servers]\nmine = {command = "x"}\n',
        'text = """\n# not a comment\n\u2028\n"""\nmodel = "no final newline"',
    ],
)
def test_every_way_of_writing_a_toml_table(home, text):
    path = home / ".codex/config.toml"
    write(home, {".codex/config.toml": text})
    assert visit(home, "codex") == []
    installed = tomllib.loads(path.read_text())
    assert installed["mcp_servers"].pop("swb")["args"][-1] == "codex"
    assert installed == {"mcp_servers": {}} | tomllib.loads(text)
    assert visit(home, "codex", remove=True) == []
    assert tomllib.loads(path.read_text()) == tomllib.loads(text)


def test_kimis_empty_list_of_hooks(home):
    write(home, {".kimi-code/config.toml": "hooks = []\n"})
    assert visit(home, "kimi") == []
    assert tomllib.loads((home / ".kimi-code/config.toml").read_text())["hooks"]
    visit(home, "kimi", remove=True)
    assert (home / ".kimi-code/config.toml").read_text() == "hooks = []\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".claude/settings.json", '{"hooks": '),
        (".claude/settings.json", "[]"),
        (".claude/settings.json", '{"hooks": {"Stop": null}}'),
        (".claude/settings.json", "{}".encode("utf-16")),
        (".claude/settings.json", "[" * 100_000),
        (".claude.json", '{"mcpServers": {"swb": {"type": "http", "url": "mine"}}}'),
        (".claude/skills/swb/SKILL.md", "my own skill"),
        (".codex/config.toml", "model = "),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_file_that_cannot_be_edited_is_named_and_nothing_changes(home, name, text):
    write(home, {name: text})
    before = snapshot(home)
    (problem,) = visit(home, re.findall(r"\w+", name)[0])
    assert name in problem and snapshot(home) == before


def test_no_rule_allows_more_than_mail_and_claims(home):
    visit(home)
    allowed = json.loads((home / ".claude/settings.json").read_text())["permissions"]["allow"]
    rules = [
        *allowed,
        *re.findall(r"pattern=(\[.*\])", (home / ".codex/rules/swb.rules").read_text()),
        *re.findall(r'toolName = "(.*)"', (home / ".gemini/policies/swb.toml").read_text()),
        *re.findall(r'pattern = "(.*)"', (home / ".kimi-code/config.toml").read_text()),
        *tomllib.loads((home / ".codex/config.toml").read_text())["mcp_servers"]["swb"]["tools"],
    ]
    mail = {"whoami", "peers", "heartbeat", "send", "reply", "inbox", "ack", "status", "thread"}
    claims = {"claim", "release", "handoff", "claims"}
    assert {re.findall("[a-z]+", rule)[-1] for rule in rules} == mail | claims
    assert "trusted_hash" not in (home / ".codex/config.toml").read_text()
    assert "PermissionRequest" not in (home / ".junie/config.json").read_text()


def test_the_command_line(tmp_path):
    host = Host("box", tmp_path, PATH="")
    write(host.home, {".codex/config.toml": 'key = "secret"\n', ".gemini/settings.json": "{"})
    before = snapshot(host.home)
    dry = host.swb("install", "--dry-run")
    codex, gemini = json.loads(dry.stdout)["harnesses"]
    assert "+[mcp_servers.swb]" in codex["diff"] and "secret" not in codex["diff"]
    assert "trust" in codex["still_to_do"] and "settings.json" in gemini["problems"][0]
    assert dry.returncode == 3 and snapshot(host.home) == before and not host.state_dir.exists()
    assert "'claude'" in host.swb("install", "cluade").stderr


def test_the_plugin_holds_the_hooks_that_install_writes():
    plugin = json.loads((assets.folder("hooks") / ".claude-plugin/plugin.json").read_text())
    hooks = claude.hooks(Launch({}, on_path=True), "plugin:swb:swb")
    assert plugin["hooks"] == {event: groups for (_, event), groups in hooks.items()}


def test_a_folder_with_odd_characters_stays_one_word(tmp_path):
    folder = tmp_path / "it's $(here)"
    folder.mkdir()
    command = Launch({"SWB_STATE_DIR": str(folder)}).command("claude", "Stop")
    subprocess.run(command, shell=True, env={}, input=b"{}", check=True)
    assert (folder / "hook-failure").exists()


VALUES = st.recursive(
    st.none() | st.integers(2, 9) | st.sampled_from(["", "a//b", '",]', "/*"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(VALUES, VALUES, st.sampled_from([None, 2]), st.sampled_from(["", " // c\n", "/* , */"]))
def test_a_rewrite_gives_the_wanted_value(held, wanted, indent, comment):
    text = json.dumps(held, indent=indent, separators=(f",{comment}", ": ")) + comment
    assert jsonc.loads(jsonc.rewrite(text, wanted)) == wanted
