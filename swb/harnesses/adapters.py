"""What differs between harnesses when a hook runs: its payload, and how to answer it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePath
from typing import Any

import msgspec

from swb.thin.hook import LONGEST_WAIT_S


class Moment(Enum):
    """A point in a session's life, whatever a harness calls it."""

    START = auto()
    PROMPT = auto()
    BEFORE_TOOL = auto()
    AFTER_TOOL = auto()
    COMPACTED = auto()
    STOP = auto()
    INTERRUPTED = auto()
    WAIT = auto()  # Stopped, with the hook parked until there is mail to wake it with.
    END = auto()


MOMENTS = {
    "SessionStart": Moment.START,
    "UserPromptSubmit": Moment.PROMPT,
    "BeforeAgent": Moment.PROMPT,
    "PreToolUse": Moment.BEFORE_TOOL,
    "BeforeTool": Moment.BEFORE_TOOL,
    "PostToolUse": Moment.AFTER_TOOL,
    "PostToolBatch": Moment.AFTER_TOOL,
    "AfterTool": Moment.AFTER_TOOL,
    "PostCompact": Moment.COMPACTED,
    "PreCompress": Moment.COMPACTED,
    "Stop": Moment.STOP,
    "AfterAgent": Moment.STOP,
    "StopFailure": Moment.INTERRUPTED,
    "Interrupt": Moment.INTERRUPTED,
    "Wait": Moment.WAIT,
    "SessionEnd": Moment.END,
}

_PATCHED_PATH = re.compile(r"^[ \t]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.*\S)", re.M)
_EDIT_TOOLS = {"edit", "write", "multiedit", "notebookedit", "write_file", "replace", "apply_patch"}
_KIMI_SEES_CHARACTERS = 2000


class Payload(msgspec.Struct):
    """The fields that swb reads. The rest, such as a tool's whole output, is skipped unparsed."""

    session_id: str | None = None
    cwd: str | None = None
    project_path: str | None = None
    agent_id: str | None = None
    source: str | None = None
    reason: str | None = None
    model: Any = None
    prompt: Any = None
    tool_name: str | None = None
    tool_input: Any = None
    tool_output: Any = None
    stop_hook_active: bool | None = None

    @property
    def folder(self) -> str | None:
        return self.project_path or self.cwd  # Junie's `cwd` may be its own home.

    @property
    def subagent(self) -> str | None:
        return None if self.agent_id in ("", "main") else self.agent_id

    @property
    def prompt_text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else ""

    @property
    def edited_paths(self) -> list[str]:
        tool, given = (self.tool_name or "edit").lower(), self.tool_input
        if tool not in _EDIT_TOOLS or not isinstance(given, dict):
            return []
        paths = [given.get(key) for key in ("file_path", "notebook_path", "path")]
        if tool == "apply_patch":
            paths += _PATCHED_PATH.findall(str(given.get("command")))
        return [str(PurePath(self.folder or "", p)) for p in paths if p and isinstance(p, str)]


@dataclass(frozen=True)
class Adapter:
    """The defaults are Claude Code's hook contract, which the others copy more or less."""

    shows_context_at: frozenset[Moment] = frozenset(
        {Moment.START, Moment.PROMPT, Moment.BEFORE_TOOL, Moment.AFTER_TOOL}
    )
    shows_mail_at: frozenset[Moment] = frozenset({Moment.PROMPT, Moment.AFTER_TOOL})
    session_variable: str | None = None  # Holds the session's id in the agent's shell.
    headless_words: frozenset[str] = frozenset()  # On its command line.
    continues_at_stop: bool = False  # For want of a wake, mail extends the turn that is ending.
    one_session_per_process: bool = True
    longest_wait_s: float = LONGEST_WAIT_S - 10
    drops_second_wake: bool = False
    clear_looks_like_startup: bool = False
    subagent_tool: str | None = None  # Set where a subagent's hooks look just like its parent's.

    def can_show(self, moment: Moment, payload: Payload) -> bool:
        return moment in self.shows_context_at

    def context(self, event: str, text: str, payload: Payload) -> Mapping[str, object]:
        return {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}

    def refusal(self, event: str, reason: str) -> Mapping[str, object]:
        decision = {"permissionDecision": "deny", "permissionDecisionReason": reason}
        return {"hookSpecificOutput": {"hookEventName": event, **decision}}


class Gemini(Adapter):
    def can_show(self, moment: Moment, payload: Payload) -> bool:
        # It drops what SessionStart says after /clear.
        return super().can_show(moment, payload) and payload.source != "clear"

    def refusal(self, event: str, reason: str) -> Mapping[str, object]:
        return {"decision": "deny", "reason": reason}


class Kimi(Adapter):
    """After a tool it takes no context, only a new result, and shows hooks the old one's start."""

    def can_show(self, moment: Moment, payload: Payload) -> bool:
        if moment is not Moment.AFTER_TOOL:
            return super().can_show(moment, payload)
        output = payload.tool_output
        # JavaScript counts UTF-16 units.
        return (
            isinstance(output, str) and len(output.encode("utf-16-le")) < 2 * _KIMI_SEES_CHARACTERS
        )

    def context(self, event: str, text: str, payload: Payload) -> Mapping[str, object]:
        if MOMENTS[event] is not Moment.AFTER_TOOL:
            return super().context(event, text, payload)
        return {"hookSpecificOutput": {"updatedToolOutput": f"{payload.tool_output}\n\n{text}"}}


class Junie(Adapter):
    def context(self, event: str, text: str, payload: Payload) -> Mapping[str, object]:
        return {"additionalContext": text}

    def refusal(self, event: str, reason: str) -> Mapping[str, object]:
        return {"decision": "block", "reason": reason}


_IN_A_TURN = frozenset({Moment.PROMPT, Moment.AFTER_TOOL})
_BEFORE_WORK = frozenset({Moment.PROMPT, Moment.BEFORE_TOOL})

ADAPTERS: dict[str, Adapter] = {
    "claude": Adapter(
        session_variable="CLAUDE_CODE_SESSION_ID", headless_words=frozenset({"-p", "--print"})
    ),
    "codex": Adapter(
        # Not CODEX_THREAD_ID: a subagent has its own, and shares its parent's mailbox.
        session_variable="CODEX_SESSION_ID",
        headless_words=frozenset({"exec", "e", "review"}),
        one_session_per_process=False,
    ),
    "opencode": Adapter(
        _IN_A_TURN, session_variable="OPENCODE_SESSION_ID", one_session_per_process=False
    ),
    "pi": Adapter(_IN_A_TURN, session_variable="PI_SESSION_ID"),
    "gemini": Gemini(
        _IN_A_TURN | {Moment.START},
        headless_words=frozenset({"-p", "--prompt", "--acp"}),
        continues_at_stop=True,
        subagent_tool="invoke_agent",
    ),
    "kimi": Kimi(
        _IN_A_TURN | {Moment.START},
        session_variable="KIMI_CODE_SESSION_ID",
        longest_wait_s=590,  # Kimi kills a hook at 600 s.
        drops_second_wake=True,
        clear_looks_like_startup=True,
        headless_words=frozenset({"-p", "--prompt", "acp", "web"}),
    ),
    "junie": Junie(
        _BEFORE_WORK, _BEFORE_WORK, headless_words=frozenset({"--task"}), continues_at_stop=True
    ),
}


def adapter_for(harness: str) -> Adapter:
    return ADAPTERS.get(harness) or Adapter()
