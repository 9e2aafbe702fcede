"""Junie. This rests on its documentation alone, which gives no way to wake it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from swb.harnesses.install.entries import File, Launch, hook_lists
from swb.harnesses.install.files import SharedFile
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.payload import Moment, Payload

# Never PermissionRequest: there, a hook that exits 0 approves the action.
_EVENTS = ("SessionStart", "UserPromptSubmit", "PreToolUse", "Stop", "StopFailure", "SessionEnd")


class Junie(Harness):
    title = "Junie"
    folder_variable = ("JUNIE_HOME", "")
    shows_context_at = shows_mail_at = {Moment.PROMPT, Moment.BEFORE_TOOL}
    continues_at_stop = True
    headless_words = {"--task"}

    def files(self, folder: Path, launch: Launch) -> Iterator[File]:
        hooks = {event: [launch.hook("junie", event)] for event in _EVENTS}
        yield SharedFile(folder / "mcp/mcp.json", {}, ("mcpServers",), launch.server("junie"))
        yield SharedFile(folder / "config.json", hook_lists(hooks))

    def context(self, event: str, text: str, payload: Payload) -> Mapping[str, object]:
        return {"additionalContext": text}

    def refusal(self, event: str, reason: str) -> Mapping[str, object]:
        return {"decision": "block", "reason": reason}
