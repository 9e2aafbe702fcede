"""OpenCode. Its plugin, `hooks/opencode.js`, calls the hooks and waits for mail."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from swb.harnesses.install.entries import File, Launch, plugin
from swb.harnesses.install.files import SharedFile
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.headless import BUSY, Failure, Headless, Run, each, json_lines, last
from swb.harnesses.shared.payload import Moment
from swb.protocol.usage import Usage


class _Run(Headless):
    """It speaks ACP too, but reports its tokens only here."""

    def arguments(self, run: Run) -> list[str]:
        words = ["run", "--format", "json", *(["--session", run.resume] if run.resume else [])]
        return words + (["--auto"] if run.permissions == "full" else [])

    def read(self, output: bytes, run: Run) -> str | Failure | None:
        events = json_lines(output)
        run.conversation = events[-1].get("sessionID") if events else None
        steps = each(events, "step_finish", "part")
        for step in steps:
            used = step["tokens"]
            input_tokens = used["input"] + used["cache"]["read"] + used["cache"]["write"]
            output_tokens = used["output"] + used["reasoning"]
            # A cost of zero means that it has no price for the model.
            run.usage.append(Usage(run.model, input_tokens, output_tokens, step["cost"] or None))
        if error := last(events, "error").get("error"):
            details = error.get("data", {})
            busy = details.get("statusCode") in BUSY
            return Failure(f"opencode: {details.get('message', error['name'])}", busy=busy)
        if not steps:
            return None
        parts = each(events, "text", "part")
        answer = "".join(p["text"] for p in parts if p["messageID"] == steps[-1]["messageID"])
        if steps[-1]["reason"] != "stop":
            return Failure(f"opencode stopped early ({steps[-1]['reason']}).", answer, cut_off=True)
        return answer


class OpenCode(Harness):
    title = "OpenCode"
    default_folder = ".config/opencode"
    folder_variable = ("XDG_CONFIG_HOME", "opencode")
    session_variable = "OPENCODE_SESSION_ID"  # The plugin sets it.
    other_session_variables = ("OPENCODE_PID",)
    one_session_per_process = False
    shows_context_at = {Moment.PROMPT, Moment.AFTER_TOOL}
    headless = _Run()
    writes_unasked = True

    def files(self, folder: Path, launch: Launch) -> Iterator[File]:
        server: dict[str, Any] = {"type": "local", "command": launch.words("channel", "opencode")}
        if launch.env:
            server["environment"] = launch.env
        plain, commented = folder / "opencode.json", folder / "opencode.jsonc"
        config = commented if commented.exists() and not plain.exists() else plain
        with suppress(OSError):  # Our entry stays where it is if the other file appears later.
            config = commented if b"swb/thin/channel.py" in commented.read_bytes() else config
        yield SharedFile(config, {}, ("mcp",), server)
        yield plugin(folder / "plugins/swb.js", "opencode.js", launch)
