"""Cursor's CLI. This rests on its documentation and on its users' reports, and has not been run.

They give no way to wake it. Cursor's editor reads the same files, and gets only the tools: its
conversations share one MCP server, which couldn't tell whose call it had.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from swb.harnesses.install.entries import HOOK_TIMEOUT_S, File, Handler, Launch
from swb.harnesses.install.files import SharedFile
from swb.harnesses.shared.approved import TOOLS
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.headless import Acp
from swb.harnesses.shared.identity import is_contained
from swb.harnesses.shared.payload import Moment, Payload
from swb.protocol.caller import Caller

_EDITOR_VERSION = re.compile(r"\d{1,3}\.")  # The CLI's version is a date.
_SHELLS = ("sh", "bash", "dash", "zsh")
_STOPS = {"completed": "stop", "error": "StopFailure"}


class _Payload(Payload):
    conversation_id: str | None = None
    cursor_version: str | None = None
    workspace_roots: list[str] | None = None
    status: str | None = None
    is_interrupt: bool | None = None
    failure_type: str | None = None


class Cursor(Harness):
    title = "Cursor CLI"
    program = "cursor-agent"
    imports_from = ("claude",)  # Unless its user turns that off.
    shell_variable = "CURSOR_AGENT"
    other_session_variables = ("CURSOR_CONVERSATION_ID",)
    clear_looks_like_startup = True
    subagents_have_own_ids = True
    payload_type = _Payload
    events = {
        "sessionStart": Moment.START,
        "beforeSubmitPrompt": Moment.PROMPT,
        "preToolUse": Moment.BEFORE_TOOL,
        "postToolUse": Moment.AFTER_TOOL,
        "postToolUseFailure": Moment.INTERRUPTED,
        "preCompact": Moment.COMPACTED,
        "stop": Moment.STOP,
        "sessionEnd": Moment.END,
    }
    shows_context_at = {Moment.START, Moment.AFTER_TOOL}
    continues_at_stop = True
    headless_words = {"-p", "--print", "acp"}
    headless = Acp(["acp"], "--model")

    def files(self, folder: Path, launch: Launch) -> Iterator[File]:
        hooks: dict[tuple[str, ...], list[object]] = {
            ("hooks", event): [_hook(event, launch)] for event in self.events
        }
        yield SharedFile(folder / "hooks.json", hooks, defaults={"version": 1})
        # It starts an MCP server with next to no environment, and a worker's must be the worker.
        server = launch.server("cursor") | {"env": {"SWB_AGENT_ID": "${env:SWB_AGENT_ID}"}}
        yield SharedFile(folder / "mcp.json", {}, ("mcpServers",), server)
        rules = [f"Mcp(swb:{tool})" for tool in TOOLS]
        config = _config_folder(folder, launch.environ) / "cli-config.json"
        yield SharedFile(config, {("permissions", "allow"): rules}, defaults={"version": 1})

    def pid(self, caller: Caller) -> int:
        """It may run a hook inside a shell of its own, which ends with the hook."""
        pid = super().pid(caller)
        if pid and not (is_contained(caller) or "SWB_SESSION_PID" in caller.env):
            with suppress(psutil.Error):
                while (process := psutil.Process(pid)).name() in _SHELLS and process.ppid() > 1:
                    pid = process.ppid()
        return pid

    def is_running_hook(self, caller: Caller, stdin: bytes) -> bool:
        # Not by its variables, which a harness that it started would inherit.
        return b'"cursor_version"' in stdin

    def translate(self, event: str, payload: Payload, caller: Caller) -> str | None:
        assert isinstance(payload, _Payload)
        if _EDITOR_VERSION.match(payload.cursor_version or ""):
            return None
        payload.session_id = payload.conversation_id or payload.session_id
        payload.project_path = next(iter(payload.workspace_roots or ()), None)
        if payload.tool_name == "Delete":
            payload.tool_name = "Write"
        if event == "stop":
            return _STOPS.get(payload.status or "", "Interrupt")
        if payload.failure_type == "permission_denied":  # By its user or by a rule: it can't say.
            payload.decision = "rejected"
            return "PermissionResult"
        if event == "postToolUseFailure" and not payload.is_interrupt:
            return None
        return event

    def context(self, event: str, text: str, payload: Payload) -> Mapping[str, object]:
        return {"additional_context": text}

    def refusal(self, event: str, reason: str) -> Mapping[str, object]:
        return {"permission": "deny", "user_message": reason, "agent_message": reason}

    def continuation(self, text: str) -> Mapping[str, object]:
        return {"followup_message": text}


def _hook(event: str, launch: Launch) -> Handler:
    # In braces, so that whatever Cursor puts round the line applies to all of it.
    hook: Handler = {"command": f"{{ {launch.command('cursor', event)}; }}"}
    if event == "preToolUse":
        # Success without JSON may block the tool, and "allow" may approve it. A failure is no vote.
        # Without -a, grep would hold back the answer to `swb doctor`, which has a NUL in it.
        hook = {"command": f"{{ {hook['command']} | grep -a .; }}", "matcher": "Write|Delete"}
    if event == "stop":
        # Its limit would drop mail that counts as shown. swb has its own.
        hook["loop_limit"] = None
    return hook | {"timeout": HOOK_TIMEOUT_S}


def _config_folder(folder: Path, environ: Mapping[str, str]) -> Path:
    if moved := environ.get("CURSOR_CONFIG_DIR"):
        return Path(moved).expanduser().absolute()
    if (shared := environ.get("XDG_CONFIG_HOME")) and sys.platform != "darwin":
        return Path(shared, "cursor")
    return folder
