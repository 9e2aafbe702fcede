"""What each harness's files must hold for its sessions to reach agentd."""

import json
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swb.harnesses.install.files import MARK, Keys, SharedFile, WholeFile
from swb.system import assets
from swb.thin import hook

# Only these run without asking. None of them starts a process or changes the mesh.
_MAIL = ("peers", "heartbeat", "send", "inbox", "ack", "status", "thread")
_CLAIMS = ("claim", "release", "handoff", "claims")
VERBS = ("whoami", *_MAIL, *_CLAIMS)
TOOLS = ("reply", *_MAIL, *_CLAIMS)

HOOK_TIMEOUT_S = 5

File = SharedFile | WholeFile
Handler = dict[str, Any]


@dataclass
class Launch:
    """How a harness starts swb's programs."""

    env: dict[str, str]
    on_path: bool = False  # For the plugin, which can't know where swb is installed.

    def words(self, program: str, *arguments: str) -> list[str]:
        if self.on_path:
            return ["swb", program, *arguments]
        script = Path(hook.__file__).with_name(f"{program}.py")
        return [sys.executable, "-I", "-S", str(script), *arguments]

    def server(self, harness: str) -> dict[str, Any]:
        command, *arguments = self.words("channel", harness)
        return {"command": command, "args": arguments} | ({"env": self.env} if self.env else {})

    def command(self, harness: str, event: str) -> str:
        # Python exits 2 if the script has gone, and harnesses take 2 to mean "block".
        return f"{self._line(harness, event)} 2>/dev/null || true"

    def waiter(self, harness: str) -> str:
        """Exits 2, with the text on stderr, only when the hook really has mail."""
        line = self._line(harness, hook.WAIT)
        return f'mail=$({line} 2>/dev/null) && [ -n "$mail" ] && {_WAKE}; true'

    def _line(self, harness: str, event: str) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        variables.append("SWB_HARNESS_PID=$PPID")
        return " ".join([*variables, shlex.join(self.words("hook", harness, event))])


_WAKE = """{ printf '%s\\n' "$mail" >&2; exit 2; }"""


def _process(command: str, timeout: int = HOOK_TIMEOUT_S) -> Handler:
    return {"type": "command", "command": command, "timeout": timeout}


def _in_channel(event: str, *fields: str, server: str = "swb") -> Handler:
    """A hook that starts no process: the harness calls a tool that `swb channel` doesn't list."""
    filled = {name: f"${{{name}}}" for name in ("session_id", "cwd", *fields)}
    tool = {"type": "mcp_tool", "server": server, "tool": "hook"}
    return tool | {"input": {"event": event, **filled}, "timeout": HOOK_TIMEOUT_S}


def _groups(hooks: Mapping[str, list[Handler]], matchers: Mapping[str, str]) -> dict[str, Any]:
    return {
        event: [({"matcher": matchers[event]} if event in matchers else {}) | {"hooks": handlers}]
        for event, handlers in hooks.items()
    }


def _under_hooks(groups: Mapping[str, Any]) -> dict[Keys, list[Any]]:
    return {("hooks", event): items for event, items in groups.items()}


def _skills(folder: Path) -> Iterator[File]:
    for skill in sorted(assets.folder("hooks").glob("skills/*/SKILL.md")):
        text = f"{skill.read_text()}\n<!-- {MARK} -->\n"
        yield WholeFile(folder / "skills" / skill.parent.name / skill.name, text)


def _script(path: Path, name: str, launch: Launch) -> File:
    parts = [(assets.folder("hooks") / part).read_text() for part in ("agentd.js", name)]
    env = f"const INSTALLED_ENV = {json.dumps(launch.env)};\n"
    return WholeFile(path, "\n".join([f"// {MARK}\n{env}", *parts]))


def claude_hooks(launch: Launch, server: str = "swb") -> dict[str, Any]:
    def call(event: str, *fields: str) -> Handler:
        return _in_channel(event, "agent_id", *fields, server=server)

    # For a Claude Code without an inbox socket. A waiter would hang a headless run.
    needless = '[ -n "$CLAUDE_CODE_MESSAGING_SOCKET" ] || [ "$CLAUDE_CODE_SESSION_ATTENDED" != 1 ]'
    waiter = _process(f"{needless} && exit 0; {launch.waiter('claude')}", hook.LONGEST_WAIT_S)
    waiter["asyncRewake"] = True
    # MCP servers aren't there at launch and at exit, so those two events start a process.
    hooks = {
        "SessionStart": [_process(launch.command("claude", "SessionStart")), waiter],
        "UserPromptSubmit": [call("UserPromptSubmit", "prompt")],
        "PreToolUse": [call("PreToolUse", "tool_input.file_path", "tool_input.notebook_path")],
        "PostToolBatch": [call("PostToolBatch")],
        "Stop": [call("Stop"), waiter],
        "StopFailure": [_process(launch.command("claude", "StopFailure"))],
        "SessionEnd": [_process(launch.command("claude", "SessionEnd"))],
    }
    return _groups(hooks, {"PreToolUse": "Edit|Write|NotebookEdit"})


def _claude(folder: Path, launch: Launch) -> Iterator[File]:
    allowed = [f"mcp__swb__{tool}" for tool in TOOLS] + [f"Bash(swb {verb} *)" for verb in VERBS]
    lists = _under_hooks(claude_hooks(launch)) | {("permissions", "allow"): allowed}
    # The server comes first: without it, the hooks that call it would fail in plain sight.
    beside = folder.parent if folder == Path.home() / ".claude" else folder
    yield SharedFile(beside / ".claude.json", {}, ("mcpServers",), launch.server("claude"))
    yield SharedFile(folder / "settings.json", lists)


def _codex(folder: Path, launch: Launch) -> Iterator[File]:
    server = launch.server("codex")
    # Codex starts an MCP server with next to no environment.
    server["env_vars"] = ["CODEX_HOME", "SWB_STATE_DIR", "SWB_BROKER_URL", "SWB_TOKEN"]
    server["env_vars"] += ["SWB_AGENT_ID", "SWB_CHANNEL_TOOLS"]
    server["tools"] = {tool: {"approval_mode": "approve"} for tool in TOOLS}
    yield SharedFile(folder / "config.toml", {}, ("mcp_servers",), server)
    hooks = {
        "SessionStart": [_process(launch.command("codex", "SessionStart"))],
        "UserPromptSubmit": [_in_channel("UserPromptSubmit", "prompt")],
        "PreToolUse": [_in_channel("PreToolUse", "tool_name", "tool_input.command")],
        "PostToolUse": [_in_channel("PostToolUse")],
        "Stop": [_in_channel("Stop")],
        "Interrupt": [_process(launch.command("codex", "Interrupt"), 3)],
        "SessionEnd": [_process(launch.command("codex", "SessionEnd"), 3)],
    }
    groups = _groups(hooks, {"PreToolUse": "^apply_patch$"})
    yield SharedFile(folder / "hooks.json", _under_hooks(groups))
    rules = [f'prefix_rule(pattern=["swb", "{verb}"], decision="allow")' for verb in VERBS]
    why = "# Codex's sandbox denies sockets, so these verbs run outside it."
    yield WholeFile(folder / "rules/swb.rules", "\n".join([f"# {MARK}", why, *rules, ""]))


def _opencode(folder: Path, launch: Launch) -> Iterator[File]:
    server: dict[str, Any] = {"type": "local", "command": launch.words("channel", "opencode")}
    if launch.env:
        server["environment"] = launch.env
    plain, commented = folder / "opencode.json", folder / "opencode.jsonc"
    config = commented if commented.exists() and not plain.exists() else plain
    with suppress(OSError):  # Our entry stays where it is if the other file appears later.
        config = commented if b"swb/thin/channel.py" in commented.read_bytes() else config
    yield SharedFile(config, {}, ("mcp",), server)
    yield _script(folder / "plugins/swb.js", "opencode.js", launch)


def _pi(folder: Path, launch: Launch) -> Iterator[File]:
    server = launch.server("pi") | {"exposure": "direct"}
    yield SharedFile(folder / "mcp.json", {}, ("mcpServers",), server)
    yield _script(folder / "extensions/swb.js", "pi.js", launch)


def _gemini(folder: Path, launch: Launch) -> Iterator[File]:
    events = ("SessionStart", "BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent")
    hooks = {
        event: [_process(launch.command("gemini", event), HOOK_TIMEOUT_S * 1000)]  # Milliseconds.
        for event in (*events, "PreCompress", "SessionEnd")
    }
    matchers = {"BeforeTool": "^(write_file|replace|invoke_agent)$", "PreCompress": "manual"}
    lists = _under_hooks(_groups(hooks, matchers))
    yield SharedFile(folder / "settings.json", lists, ("mcpServers",), launch.server("gemini"))
    # Priority 0 lets any rule of the user's own win.
    rule = '[[rule]]\ntoolName = "mcp_swb_{}"\ndecision = "allow"\npriority = 0\n'
    policy = "\n".join([f"# {MARK}\n", *map(rule.format, TOOLS)])
    yield WholeFile(folder / "policies/swb.toml", policy)


def _kimi(folder: Path, launch: Launch) -> Iterator[File]:
    def entry(event: str, **more: object) -> dict[str, object]:
        command = launch.command("kimi", event)
        return {"event": event, "command": command, "timeout": HOOK_TIMEOUT_S} | more

    events = ("SessionStart", "UserPromptSubmit", "PostCompact", "StopFailure", "Interrupt")
    hooks = [entry(event) for event in (*events, "SessionEnd")]
    hooks += [
        entry("PreToolUse", matcher="^(Edit|Write)$"),
        # Mail can only be added by replacing a result, which is safe for those that are text.
        entry("PostToolUse", matcher="^(Bash|Edit|Write|Read|Grep|Glob)$"),
        entry("Stop", command=launch.waiter("kimi"), timeout=600),  # The most that Kimi allows.
    ]
    rules = [
        {"decision": "allow", "pattern": f"mcp__swb__{tool}", "reason": "Added by `swb install`"}
        for tool in TOOLS
    ]
    yield SharedFile(folder / "mcp.json", {}, ("mcpServers",), launch.server("kimi"))
    yield SharedFile(folder / "config.toml", {("hooks",): hooks, ("permission", "rules"): rules})


def _junie(folder: Path, launch: Launch) -> Iterator[File]:
    # Never PermissionRequest: there, a hook that exits 0 approves the action.
    events = ("SessionStart", "UserPromptSubmit", "PreToolUse", "Stop", "StopFailure", "SessionEnd")
    hooks = {event: [_process(launch.command("junie", event))] for event in events}
    yield SharedFile(folder / "mcp/mcp.json", {}, ("mcpServers",), launch.server("junie"))
    yield SharedFile(folder / "config.json", _under_hooks(_groups(hooks, {})))


@dataclass(frozen=True)
class Wiring:
    name: str  # Also the name of its program.
    title: str
    default_folder: str
    folder_variable: tuple[str, str]  # A variable that moves the folder, and the path below it.
    own_files: Callable[[Path, Launch], Iterator[File]]
    still_to_do: str = ""

    def folder(self, environ: Mapping[str, str]) -> Path:
        variable, below = self.folder_variable
        if moved := environ.get(variable):
            return Path(moved).expanduser().absolute() / below
        return Path.home() / self.default_folder

    def files(self, environ: Mapping[str, str], launch: Launch) -> list[File]:
        folder = self.folder(environ)
        return [*self.own_files(folder, launch), *_skills(folder)]


_TRUST = "Start codex and trust swb's hooks when it asks, or with /hooks. It skips them until then."

WIRINGS = {
    wiring.name: wiring
    for wiring in (
        Wiring("claude", "Claude Code", ".claude", ("CLAUDE_CONFIG_DIR", ""), _claude),
        Wiring("codex", "Codex", ".codex", ("CODEX_HOME", ""), _codex, _TRUST),
        Wiring(
            "opencode", "OpenCode", ".config/opencode", ("XDG_CONFIG_HOME", "opencode"), _opencode
        ),
        Wiring("pi", "Pi", ".pi/agent", ("PI_CODING_AGENT_DIR", ""), _pi),
        Wiring("gemini", "Gemini CLI", ".gemini", ("GEMINI_CLI_HOME", ".gemini"), _gemini),
        Wiring("kimi", "Kimi Code", ".kimi-code", ("KIMI_CODE_HOME", ""), _kimi),
        Wiring("junie", "Junie", ".junie", ("JUNIE_HOME", ""), _junie),
    )
}
