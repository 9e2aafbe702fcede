"""Carries a run through: posts each call once it can be paid for, and decides when to stop.

It keeps nothing that matters in memory, so another conductor can take over at any moment.
"""

import asyncio
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from msgspec import to_builtins
from ulid import ULID

from swb.planner import orders, report
from swb.planner.calls import MARK, Call, Feed, Mark, Purpose
from swb.planner.crew import Crew
from swb.planner.ledger import Amount
from swb.planner.orders import Order
from swb.planner.run import ROUTING, Run
from swb.protocol.errors import Conflict, NotFound
from swb.workers.backend import Options
from swb.workers.session import Session

LOOK_AROUND_S = 1
"""How often the roster is read again, and a stall looked for."""
FRUITLESS_TURNS = 3
POSTED_AT_ONCE = 16
"""This many of the largest tasks still fit in a request."""


class Stopped(Exception):
    """The run can't go on. The message is a sentence that says why."""


class Conductor:
    def __init__(self, session: Session, run: Run) -> None:
        self._session, self._run, self._limits = session, run, run.settings.limits
        self._feed = Feed(session, run.id)
        self._crew = Crew([], [], {})
        self._looked_at = -float("inf")
        self._worked_at = time.monotonic()
        self._heard_at: dict[str, float] = {}
        self._reluctant: set[str] = set()
        self._achieved = (0, 0)
        self._fruitless = 0

    async def conduct(self) -> None:
        """Return once the run has its answer, or raise `Stopped`."""
        try:
            await self._hear(0)
            while not (self._run.final and self._run.final.status == "done"):
                await self._act()
                await self._hear(LOOK_AROUND_S)
        except Exception:
            # Not on cancellation: either the subtasks went with the run, or a successor wants them.
            await self._cancel(self._run.open.values(), "the run stopped")
            raise
        await self._cancel(self._run.open.values(), "the run has its answer")

    async def _hear(self, wait_s: float) -> None:
        news = await self._feed.news(wait_s)
        self._run.update(news)
        now = time.monotonic()
        self._heard_at |= {call.id: now for call in news}
        reluctant = {worker for call in news if call.is_open for worker in call.given_back_by}
        deaths = any(call.lost for call in news)
        if now - self._looked_at >= LOOK_AROUND_S or deaths or reluctant - self._reluctant:
            self._looked_at = now
            self._reluctant |= reluctant
            run, session = self._run, self._session
            self._crew = await Crew.find(
                session, run.id, run.settings, session.host, self._reluctant
            )
        if any(not call.is_open for call in news):
            self._worked_at = now

    async def _act(self) -> None:
        run = self._run
        if not (left := run.ledger.left(self._limits) + run.ledger.reserved).covers(Amount()):
            raise Stopped(self._out_of_budget(left, Amount()))
        if unwanted := [c for c in run.open.values() if run.is_obsolete(c) or self._is_stranded(c)]:
            return await self._cancel(unwanted, "the plan, or the choice of workers, has changed")
        drafts = list(self._paid_for(self._due()))
        if not (drafts or run.open) and self._crew.members:
            self._check_that_planning_can_help()
            drafts = list(self._paid_for([run.next_turn]))
        for start in range(0, len(drafts), POSTED_AT_ONCE):
            await self._session.call(
                "task_graph",
                me=self._session.agent_id,
                parent=run.id,
                notify=False,
                tasks=drafts[start : start + POSTED_AT_ONCE],
            )
        return self._check_for_stall()

    def _due(self) -> Iterator[Purpose]:
        run = self._run
        if run.mode == "auto" and not run.call_for(ROUTING):
            yield ROUTING
        may_plan = run.turns < self._limits.max_turns and not run.refusal
        if run.plan.more and may_plan and not run.call_for(run.next_turn):
            yield run.next_turn
        yield from (
            purpose for name, purpose in run.waiting.items() if run.can_start(run.plan.steps[name])
        )

    def _paid_for(self, purposes: Iterable[Purpose]) -> Iterator[dict[str, Any]]:
        """Tasks for as many of the calls as there is room and money for, in order."""
        run = self._run
        left, posted = run.ledger.left(self._limits), 0
        for purpose in purposes:
            in_flight = len(run.open) + posted
            if in_flight >= self._limits.parallel:
                return
            if (order := orders.prepare(run, self._crew, purpose)) is None:
                continue
            cap = order.cap(left, max(len(run.waiting) - posted, 1), alone=not in_flight)
            if cap is None and in_flight:
                return
            if cap is None:
                raise Stopped(self._out_of_budget(left, order.cost(orders.FEWEST_OUTPUT_TOKENS)))
            yield self._draft(order, cap, len(run.calls) + posted)
            left, posted = left - cap, posted + 1

    def _draft(self, order: Order, cap: Amount, serial: int) -> dict[str, Any]:
        limits, planning = self._limits, order.purpose.role == "planner"
        plan_limits = (limits.max_tasks, limits.max_depth) if planning else (0, 0)
        mark = Mark(order.purpose, self._run.sitting, serial, order.route.metered, plan_limits)
        options = Options(
            max_output_tokens=order.output_tokens,
            max_tokens=cap.tokens,
            max_cost_usd=cap.usd,
            prices=self._run.settings.prices,
        )
        return {
            # An id of our own makes it safe to post again if agentd's answer is lost.
            "task_id": str(ULID()),
            "title": order.title,
            "description": order.text,
            "depends_on": [call.id for call in order.inputs],
            "required_all": order.route.required,
            "priority": int(planning),
            "options": {**to_builtins(options), MARK: mark},
        }

    def _is_stranded(self, call: Call) -> bool:
        """Whether it waits for workers that have left or turned it down, while others are keen."""
        if call.status != "pending" or self._crew.is_eager_for(call.required):
            return False
        # One that was only just given back may be on its way to another worker.
        if time.monotonic() - self._heard_at[call.id] < LOOK_AROUND_S / 2:
            return False
        route = orders.route_for(self._run, self._crew, call.mark.purpose)
        return route is not None and self._crew.is_eager_for(route.required)

    async def _cancel(self, calls: Iterable[Call], why: str) -> None:
        async def cancel(call: Call) -> None:
            with suppress(Conflict, NotFound):  # It has ended by itself.
                me = self._session.agent_id
                await self._session.call("task_cancel", me=me, task_id=call.id, note=why)

        await asyncio.gather(*map(cancel, calls))

    # Reasons to stop

    def _check_that_planning_can_help(self) -> None:
        run = self._run
        if run.mode == "direct":
            failure = run.final.output.why_failed if run.final and run.final.output else ""
            raise Stopped(f"The worker did not finish. {failure}")
        last = f" Its last reply was not used: {run.refusal}" if run.refusal else ""
        if run.turns >= self._limits.max_turns:
            turns = report.counted(self._limits.max_turns, "turn")
            raise Stopped(f"The planner has had its {turns} (--max-turns).{last}")
        achieved = (run.counts["done"], len(run.plan.steps) if run.plan.more else 0)
        self._fruitless = self._fruitless + 1 if achieved == self._achieved else 1
        self._achieved = achieved
        if self._fruitless > FRUITLESS_TURNS:
            raise Stopped(f"Stalled: {FRUITLESS_TURNS} planner turns finished no step.{last}")

    def _check_for_stall(self) -> None:
        """A slow worker is no stall, however slow, so long as it lives and can be heard."""
        present = {member.agent_id for member in self._crew.members}
        calls = self._run.open.values()
        running = [c for c in calls if c.status == "in_progress" and c.worker in present]
        if any(not call.given_back_by for call in running):
            self._worked_at = time.monotonic()
        if not running and time.monotonic() - self._worked_at > self._limits.stall_seconds:
            why = report.waiting_because(self._run) or "no worker is free, or can be reached"
            raise Stopped(f"Stalled for {self._limits.stall_seconds:g} s: {why.rstrip('.')}.")

    def _out_of_budget(self, left: Amount, needed: Amount) -> str:
        if left.usd < needed.usd:
            limit = f"{report.dollars(self._limits.max_cost)} (--max-cost)"
        else:
            limit = f"{self._limits.max_tokens:,} tokens (--max-tokens)"
        return f"Another call could pass the limit of {limit}."
