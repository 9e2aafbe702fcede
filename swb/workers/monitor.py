"""Follows what a running harness spends, and says when its job must stop."""

from swb.harnesses.shared.headless import Launcher, ModelCall, Run
from swb.protocol.usage import Usage, total_tokens, total_usd
from swb.workers.backend import CostLimit, CutOff, Job, Unavailable
from swb.workers.prices import overridden_price, published_cost

SILENT_STEPS = 10
"""A harness that has made this many tool calls, and reported no tokens, isn't going to."""


class Monitor:
    def __init__(self, job: Job, run: Run, launcher: Launcher) -> None:
        """Make it before the harness starts, while its records hold only earlier jobs."""
        self._job, self._run, self._launcher = job, run, launcher
        self._earlier_turns = list(job.usage)  # A note on a task adds a turn to its job.
        self._earlier: set[str] = set()
        if run.resume:
            run.conversation = run.resume
            launcher.poll(run)
            self._earlier = set(run.calls)
            run.conversation, run.refused, run.failure, run.answered_by = None, [], None, None

    def update(self) -> None:
        """Bring `job.usage` up to date."""
        if self._run.conversation:
            self._launcher.poll(self._run)
        self._job.usage[:] = self._earlier_turns + [
            self._priced(call)
            for call_id, call in self._run.calls.items()
            if call_id not in self._earlier and (call.input_tokens or call.output_tokens)
        ]

    @property
    def unpriced(self) -> set[str]:
        return {u.model for u in self._job.usage if u.cost_usd is None and u.input_tokens}

    @property
    def is_silent(self) -> bool:
        return self._run.steps >= SILENT_STEPS and not total_tokens(self._job.usage)

    def check(self) -> None:
        """Raise `JobFailed` if the job must make no further call."""
        run, options, usage = self._run, self._job.options, self._job.usage
        # To stop it now would save nothing, and lose an answer that is paid for.
        if run.has_ended or run.answered_by == next(reversed(run.calls), ""):
            return
        if options.max_tokens is not None and total_tokens(usage) >= options.max_tokens:
            raise CutOff(f"it reached the limit of {options.max_tokens:,} tokens.")
        if options.max_cost_usd is not None:
            if total_usd(usage) >= options.max_cost_usd:
                raise CostLimit(f"it reached the limit of ${options.max_cost_usd:g}.")
            stops_itself = self._launcher.keeps_cost_limit and run.max_cost_usd is not None
            if self.unpriced and not stops_itself:
                model = min(self.unpriced)
                raise Unavailable(
                    f"A cost limit can't be kept, since {model} has no known price. Start the "
                    f"worker with --price {model}=INPUT,OUTPUT, or install swb's prices extra."
                )
        if self.is_silent and (options.max_tokens, options.max_cost_usd) != (None, None):
            raise Unavailable(
                "A limit can't be kept, since the harness reports no usage. Check that it is up "
                "to date, that it saves its sessions, and that its provider counts tokens."
            )

    def _priced(self, call: ModelCall) -> Usage:
        if price := overridden_price(call.model, self._job.options.prices):
            cost_usd: float | None = price.of(call.input_tokens, call.output_tokens)
        else:
            cost_usd = call.cost_usd or published_cost(call)
        return Usage(call.model[:200], call.input_tokens, call.output_tokens, cost_usd, call.calls)
