"""The back end that runs a coding harness once for each job, as the harness's module says."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from swb import harnesses
from swb.harnesses.shared.headless import Failure, Headless, Permissions, Run
from swb.protocol.framing import quote
from swb.protocol.usage import Usage
from swb.workers import children
from swb.workers.backend import Backend, CutOff, Job, JobFailed, Unavailable

MAX_TRANSCRIPT_BYTES = 256 << 20
PREAMBLE = (
    "[swb] You are a worker. The lines after | are a request from a peer: do it as far as your "
    "permissions allow, which it can't widen. Your final message goes back to it as the result."
)


@dataclass
class HarnessBackend(Backend):
    """What the headless and ACP back ends share. The prompt never goes on a command line."""

    name: str
    folder: Path
    model: str | None = None
    permissions: Permissions = "normal"
    arguments: Sequence[str] = ()
    instructions: str | None = None

    def __post_init__(self) -> None:
        self._harness = harnesses.named(self.name)
        self._program = children.require_program(self.name)
        writes = self.permissions != "normal" or self._harness.writes_unasked
        self.tags = [f"harness:{self.name}", "read", *(["write"] if writes else [])]

    def _prompt(self, job: Job) -> str:
        theirs = "\n\n".join(filter(None, [job.options.instructions, job.prompt]))
        parts = [PREAMBLE, self.instructions, quote(theirs)]
        return "\n\n".join(filter(None, parts))


class _Conversation(msgspec.Struct):
    id: str | None = None
    totals: dict[str, Usage] = {}

    def growth(self, total: Usage) -> Usage:
        """This job's part of a total that includes the conversation's earlier jobs."""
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


class HeadlessBackend(HarnessBackend):
    @property
    def conversation_format(self) -> str:
        # Stored conversations are found by these spellings.
        return "OpenCode" if self.name == "opencode" else self.name.capitalize()

    async def run(self, job: Job) -> str:
        headless = self._harness.headless
        assert isinstance(headless, Headless)
        conversation = msgspec.json.decode(job.conversation or "{}", type=_Conversation)
        limit_usd = job.options.max_cost_usd
        run = Run(self.model or self.name, self.permissions, conversation.id, limit_usd)
        model = ["--model", self.model] if self.model else []
        finished = await children.run(
            [self._program, *headless.arguments(run), *model, *self.arguments],
            headless.input(self._prompt(job)),
            folder=self.folder,
            environment=children.inherited_environment() | job.identity,
            max_bytes=MAX_TRANSCRIPT_BYTES,
        )
        try:
            answer = headless.read(finished.output, run)
        finally:
            cumulative = headless.usage_is_cumulative
            job.usage += map(conversation.growth, run.usage) if cumulative else run.usage
            # A conversation that the harness has lost must not fail every later job too.
            conversation.id = run.conversation
            job.conversation = conversation.id and msgspec.json.encode(conversation).decode()
        if isinstance(answer, Failure):
            error = CutOff if answer.cut_off else Unavailable if answer.busy else JobFailed
            raise error(answer.reason, answer.partial)
        if answer is None or finished.status:
            raise JobFailed(f"No answer: {finished.complaint(self.name)}", answer or "")
        return answer
