"""What a run has spent, and what it has set aside.

Each call is posted with a cap that its worker keeps to. The whole cap is set aside until the worker
reports, so the calls in flight on all hosts together can't pass the run's limit.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from swb.planner.calls import Call
from swb.planner.shapes import Limits, Role, Spend
from swb.protocol.usage import Usage, by_model, total_tokens, total_usd


@dataclass(frozen=True)
class Amount:
    usd: float = 0
    tokens: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.usd + other.usd, self.tokens + other.tokens)

    def __mul__(self, factor: float) -> "Amount":
        return Amount(self.usd * factor, int(self.tokens * factor))

    def __sub__(self, other: "Amount") -> "Amount":
        return self + other * -1

    def covers(self, other: "Amount") -> bool:
        return self.usd >= other.usd and self.tokens >= other.tokens

    def at_most(self, other: "Amount") -> "Amount":
        return Amount(min(self.usd, other.usd), min(self.tokens, other.tokens))

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(max(self.usd, other.usd), max(self.tokens, other.tokens))


class Budget:
    def __init__(self) -> None:
        self.spent = Amount()
        self.reserved = Amount()
        """For calls that are waiting or running."""
        self.unreported = Amount()
        """For calls whose worker died or fell silent, which may have cost their whole cap."""

    def replace(self, old: Call | None, new: Call) -> None:
        if old:
            self._add(old, -1)
        self._add(new, 1)

    def _add(self, call: Call, sign: int) -> None:
        used = Amount(total_usd(call.usage), total_tokens(call.usage))
        rest = (Amount(call.cap_usd, call.cap_tokens) - used).at_least(Amount()) * sign
        self.spent += used * sign
        if call.is_open:
            self.reserved += rest
        elif call.unreported:
            self.unreported += rest

    def left(self, limits: Limits) -> Amount:
        """Below zero if a worker that keeps to no cap has overspent."""
        limit = Amount(limits.max_cost, limits.max_tokens)
        left = limit - self.spent - self.reserved - self.unreported
        # Rounded, so that the error in a sum of floats doesn't look like overspending.
        return Amount(round(left.usd, 10), left.tokens)


def spend_by_role(calls: Iterable[Call]) -> list[Spend]:
    roles: dict[Role, list[Usage]] = {}
    for call in calls:
        roles.setdefault(call.info.purpose.role, []).extend(call.usage)
    rows = []
    for role, usage in roles.items():
        for u in by_model(usage):
            cost_usd = u.cost_usd and round(u.cost_usd, 10)
            rows.append(Spend(role, u.model, u.calls, u.input_tokens, u.output_tokens, cost_usd))
    return rows
