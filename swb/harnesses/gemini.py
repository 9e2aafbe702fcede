"""Gemini CLI. It can't be woken, since a hook that waits blocks its terminal."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from swb.harnesses.install.entries import HOOK_TIMEOUT_S, TOOLS, File, Launch, hook_lists
from swb.harnesses.install.files import MARK, SharedFile, WholeFile
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.headless import Acp
from swb.harnesses.shared.payload import Moment, Payload


class Gemini(Harness):
    title = "Gemini CLI"
    folder_variable = ("GEMINI_CLI_HOME", ".gemini")
    shell_variable = "GEMINI_CLI"
    other_session_variables = ("GEMINI_SESSION_ID",)  # Only its hooks get this.
    events = {
        "BeforeAgent": Moment.PROMPT,
        "BeforeTool": Moment.BEFORE_TOOL,
        "AfterTool": Moment.AFTER_TOOL,
        "AfterAgent": Moment.STOP,
        "PreCompress": Moment.COMPACTED,
    }
    shows_context_at = {Moment.START, Moment.PROMPT, Moment.AFTER_TOOL}
    subagent_tool = "invoke_agent"
    continues_at_stop = True
    headless_words = {"-p", "--prompt", "--acp"}
    headless = Acp(["--acp"], model_flag="--model")

    def files(self, folder: Path, launch: Launch) -> Iterator[File]:
        events = ("SessionStart", *self.events, "SessionEnd")
        timeout_ms = HOOK_TIMEOUT_S * 1000
        hooks = {event: [launch.hook("gemini", event, timeout_ms)] for event in events}
        edits = "^(write_file|replace|invoke_agent)$"
        lists = hook_lists(hooks, BeforeTool=edits, PreCompress="manual")
        yield SharedFile(folder / "settings.json", lists, ("mcpServers",), launch.server("gemini"))
        # Priority 0 lets any rule of the user's own win.
        rule = '[[rule]]\ntoolName = "mcp_swb_{}"\ndecision = "allow"\npriority = 0\n'
        policy = "\n".join([f"# {MARK}\n", *map(rule.format, TOOLS)])
        yield WholeFile(folder / "policies/swb.toml", policy)

    def can_show(self, moment: Moment, payload: Payload) -> bool:
        # It drops what SessionStart says after /clear.
        return super().can_show(moment, payload) and payload.source != "clear"

    def refusal(self, event: str, reason: str) -> Mapping[str, object]:
        return {"decision": "deny", "reason": reason}
