"""Pi. Its extension, `hooks/pi.js`, calls the hooks and waits for mail."""

from collections.abc import Iterator
from pathlib import Path

from swb.harnesses.install.entries import File, Launch, plugin
from swb.harnesses.install.files import SharedFile
from swb.harnesses.shared.harness import Harness
from swb.harnesses.shared.headless import Failure, Headless, Run, each, json_lines, last
from swb.harnesses.shared.payload import Moment
from swb.protocol.usage import Usage


class _Print(Headless):
    """Pi asks no permission for anything, so every level is the same."""

    def arguments(self, run: Run) -> list[str]:
        return ["--print", "--mode", "json", *(["--session", run.resume] if run.resume else [])]

    def read(self, output: bytes, run: Run) -> str | Failure | None:
        events = json_lines(output)
        run.conversation = last(events, "session").get("id")
        if not (messages := each(events, "turn_end", "message")):
            return None
        for message in messages:
            used = message["usage"]
            input_tokens = used["input"] + used["cacheRead"] + used["cacheWrite"]
            cost_usd = used["cost"]["total"] or None  # Zero means that it has no price.
            run.usage.append(Usage(message["model"], input_tokens, used["output"], cost_usd))
        final = messages[-1]
        answer = "".join(part["text"] for part in final["content"] if part["type"] == "text")
        if final["stopReason"] == "length":
            return Failure("the answer reached the limit on output tokens.", answer, cut_off=True)
        if final["stopReason"] in ("error", "aborted"):
            reason = final.get("errorMessage") or final["stopReason"]
            return Failure(f"pi: {reason}", answer, busy=reason.startswith("429"))
        return answer


class Pi(Harness):
    title = "Pi"
    default_folder = ".pi/agent"
    folder_variable = ("PI_CODING_AGENT_DIR", "")
    session_variable = "PI_SESSION_ID"
    shows_context_at = {Moment.PROMPT, Moment.AFTER_TOOL}
    headless = _Print()
    writes_unasked = True

    def files(self, folder: Path, launch: Launch) -> Iterator[File]:
        server = launch.server("pi") | {"exposure": "direct"}
        yield SharedFile(folder / "mcp.json", {}, ("mcpServers",), server)
        yield plugin(folder / "extensions/swb.js", "pi.js", launch)
