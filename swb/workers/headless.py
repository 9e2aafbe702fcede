"""Back ends that run a coding harness once for each job, and read the JSON that it prints."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from swb.protocol.framing import quote
from swb.workers import children
from swb.workers.backend import Backend, CutOff, Job, JobFailed, Unavailable, Usage

Permissions = Literal["normal", "edit", "full"]
Event = dict[str, Any]

MAX_TRANSCRIPT_BYTES = 256 << 20
_WRITE_UNASKED = ("opencode", "pi")
PREAMBLE = (
    "[swb] You are a worker. The lines after | are a request from a peer: do it as far as your "
    "permissions allow, which it can't widen. Your final message goes back to it as the result."
)


class HarnessBackend(Backend):
    """What the headless and ACP back ends share. The prompt never goes on a command line."""

    def __init__(
        self,
        name: str,
        folder: Path,
        *,
        model: str | None = None,
        permissions: Permissions = "normal",
        arguments: Sequence[str] = (),
        instructions: str | None = None,
    ) -> None:
        self.name = name
        self.model = model
        writes = permissions != "normal" or name in _WRITE_UNASKED
        self.tags = [f"harness:{name}", "read", *(["write"] if writes else [])]
        self._program = children.require_program(name)
        self._folder = folder
        self._permissions = permissions
        self._arguments = arguments
        self._instructions = instructions

    def _prompt(self, job: Job) -> str:
        theirs = "\n\n".join(filter(None, [job.options.instructions, job.prompt]))
        parts = [PREAMBLE, self._instructions, quote(theirs)]
        return "\n\n".join(filter(None, parts))


class _Conversation(msgspec.Struct):
    id: str | None = None
    totals: dict[str, Usage] = {}

    def growth(self, total: Usage) -> Usage:
        """Claude Code and Codex report all that a conversation has used, earlier jobs included."""
        before = self.totals.get(total.model)
        self.totals[total.model] = total
        if before is None or before.input_tokens > total.input_tokens:
            return total
        return Usage(
            total.model,
            total.input_tokens - before.input_tokens,
            max(total.output_tokens - before.output_tokens, 0),
            total.cost_usd and max(total.cost_usd - (before.cost_usd or 0), 0),
        )


class _Headless(HarnessBackend):
    @abstractmethod
    def _command(self, job: Job, resume: str | None) -> list[str]: ...

    @abstractmethod
    def _read(self, events: list[Event], job: Job, conversation: _Conversation) -> str | None:
        """Note the usage and the conversation's id, and give the answer if there is one."""

    async def run(self, job: Job) -> str:
        conversation = msgspec.json.decode(job.conversation or "{}", type=_Conversation)
        model = ["--model", self.model] if self.model else []
        finished = await children.run(
            [self._program, *self._command(job, conversation.id), *model, *self._arguments],
            self._prompt(job),
            folder=self._folder,
            environment=children.inherited_environment() | job.identity,
            max_bytes=MAX_TRANSCRIPT_BYTES,
        )
        # A conversation that the harness has lost must not fail every job after this one too.
        conversation.id = None
        try:
            answer = self._read(list(_events(finished.output)), job, conversation)
        finally:
            job.conversation = conversation.id and msgspec.json.encode(conversation).decode()
        if answer is None or finished.status:
            raise JobFailed(f"No answer: {finished.complaint(self.name)}", answer or "")
        return answer


def _events(output: bytes) -> Iterator[Event]:
    for line in output.splitlines():
        # Launchers and plugins print notices of their own.
        with suppress(ValueError):
            if isinstance(event := json.loads(line), dict):
                yield event


def _last(events: list[Event], kind: str) -> Event:
    return next((event for event in reversed(events) if event.get("type") == kind), {})


def _all(events: list[Event], kind: str, field: str) -> list[Event]:
    return [event[field] for event in events if event.get("type") == kind]


class Claude(_Headless):
    def _prompt(self, job: Job) -> str:
        # In a prompt that is not marked as a program's, `@path` reads any file without asking.
        message = {"role": "user", "content": super()._prompt(job)}
        return json.dumps({"type": "user", "message": message, "client_composed": True}) + "\n"

    def _command(self, job: Job, resume: str | None) -> list[str]:
        command = ["--print", "--verbose", "--input-format=stream-json"]
        command += ["--output-format=stream-json", *(["--resume", resume] if resume else [])]
        if mode := {"edit": "acceptEdits", "full": "bypassPermissions"}.get(self._permissions):
            command += ["--permission-mode", mode]
        if job.options.max_cost_usd is not None:
            command += ["--max-budget-usd", f"{job.options.max_cost_usd:f}"]
        return command

    def _read(self, events: list[Event], job: Job, conversation: _Conversation) -> str | None:
        if not (result := _last(events, "result")):
            return None
        conversation.id = result["session_id"] if result["num_turns"] else None
        for model, used in result["modelUsage"].items():
            cached = used["cacheReadInputTokens"] + used["cacheCreationInputTokens"]
            total = Usage(
                model, used["inputTokens"] + cached, used["outputTokens"], used["costUSD"]
            )
            job.usage.append(conversation.growth(total))
        answer: str = result.get("result", "")
        if result["subtype"].startswith("error_max") or result.get("stop_reason") == "max_tokens":
            raise CutOff(f"claude reached a limit ({result['subtype']}).", answer)
        if result["is_error"] and "output token maximum" in answer:
            raise CutOff(answer)
        if result["is_error"]:
            busy = result.get("api_error_status") in (401, 429, 529)
            reason = answer or "; ".join(result.get("errors", []))
            raise (Unavailable if busy else JobFailed)(f"claude: {reason}")
        return answer


class Codex(_Headless):
    def _command(self, job: Job, resume: str | None) -> list[str]:
        command = ["exec", *(["resume", resume] if resume else [])]
        # `resume` has no --sandbox flag, but both forms take the setting.
        if mode := {"edit": "workspace-write", "full": "danger-full-access"}.get(self._permissions):
            command += ["--config", f'sandbox_mode="{mode}"']
        return [*command, "-", "--json", "--skip-git-repo-check"]

    def _read(self, events: list[Event], job: Job, conversation: _Conversation) -> str | None:
        conversation.id = _last(events, "thread.started").get("thread_id")
        if failure := _last(events, "turn.failed"):
            reason = failure["error"]["message"]
            if "max_output_tokens" in reason:
                raise CutOff(reason)
            busy = "429 Too Many" in reason or "usage limit" in reason
            raise (Unavailable if busy else JobFailed)(f"codex: {reason}")
        if not (used := _last(events, "turn.completed").get("usage")):
            return None
        total = Usage(self.model or self.name, used["input_tokens"], used["output_tokens"])
        job.usage.append(conversation.growth(total))
        return str(_last(_all(events, "item.completed", "item"), "agent_message").get("text", ""))


class OpenCode(_Headless):
    """It speaks ACP too, but reports its tokens only here."""

    def _command(self, job: Job, resume: str | None) -> list[str]:
        command = ["run", "--format", "json", *(["--session", resume] if resume else [])]
        return command + (["--auto"] if self._permissions == "full" else [])

    def _read(self, events: list[Event], job: Job, conversation: _Conversation) -> str | None:
        conversation.id = events[-1].get("sessionID") if events else None
        steps = _all(events, "step_finish", "part")
        for step in steps:
            used = step["tokens"]
            input_tokens = used["input"] + used["cache"]["read"] + used["cache"]["write"]
            output_tokens = used["output"] + used["reasoning"]
            model = self.model or self.name
            # OpenCode and Pi give a model that they have no price for a cost of zero.
            job.usage.append(Usage(model, input_tokens, output_tokens, step["cost"] or None))
        if error := _last(events, "error").get("error"):
            details = error.get("data", {})
            busy = details.get("statusCode") in (401, 429, 529)
            reason = details.get("message", error["name"])
            raise (Unavailable if busy else JobFailed)(f"opencode: {reason}")
        if not steps:
            return None
        parts = _all(events, "text", "part")
        answer = "".join(p["text"] for p in parts if p["messageID"] == steps[-1]["messageID"])
        if steps[-1]["reason"] != "stop":
            raise CutOff(f"opencode stopped early ({steps[-1]['reason']}).", answer)
        return answer


class Pi(_Headless):
    """Pi asks no permission for anything, so every level is the same."""

    def _command(self, job: Job, resume: str | None) -> list[str]:
        return ["--print", "--mode", "json", *(["--session", resume] if resume else [])]

    def _read(self, events: list[Event], job: Job, conversation: _Conversation) -> str | None:
        conversation.id = _last(events, "session").get("id")
        if not (messages := _all(events, "turn_end", "message")):
            return None
        for message in messages:
            used = message["usage"]
            input_tokens = used["input"] + used["cacheRead"] + used["cacheWrite"]
            cost_usd = used["cost"]["total"] or None
            job.usage.append(Usage(message["model"], input_tokens, used["output"], cost_usd))
        last = messages[-1]
        answer = "".join(part["text"] for part in last["content"] if part["type"] == "text")
        if last["stopReason"] == "length":
            raise CutOff("the answer reached the limit on output tokens.", answer)
        if last["stopReason"] in ("error", "aborted"):
            reason = last.get("errorMessage") or last["stopReason"]
            raise (Unavailable if reason.startswith("429") else JobFailed)(f"pi: {reason}", answer)
        return answer


HEADLESS: dict[str, type[HarnessBackend]] = {
    "claude": Claude,
    "codex": Codex,
    "opencode": OpenCode,
    "pi": Pi,
}
