"""Which workers can keep to a task's limits on cost and tokens, as their tags tell."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from swb.protocol.tags import values_of

# It knows what a job has used while the job runs, and stops it at a limit.
MONITORED = "monitored"
# As in `unpriced:qwen3`: it calls this model, and can't tell what that costs.
UNPRICED = "unpriced:"
# Its owner's `--daily-cost` allows it no more work for now.
RESTING = "resting:daily-cost"


class SpendingLimits(NamedTuple):
    """Which limits a task has, without their amounts."""

    cost: bool = False
    tokens: bool = False
    priced: tuple[str, ...] = ()  # The models whose prices the task gives.


def limits_in(options: Mapping[str, Any]) -> SpendingLimits | None:
    cost, tokens = (options.get(name) is not None for name in ("max_cost_usd", "max_tokens"))
    prices = options.get("prices")
    priced = tuple(sorted(map(str.lower, prices))) if isinstance(prices, dict) else ()
    return SpendingLimits(cost, tokens, priced) if cost or tokens or priced else None


def unpriced_tag(model: str) -> str:
    return (UNPRICED + "-".join(model.lower().replace(",", " ").split()))[:100]


def why_unfit(
    tags: Collection[str], limits: SpendingLimits | None, *, in_limited_plan: bool = False
) -> str | None:
    """Why a session can't have a task, in words that follow its name.

    Commands and people's sessions are never unfit: swb makes no model call for them.
    """
    if RESTING in tags:
        return _why_resting(tags)
    if not (limits or in_limited_plan):
        return None
    cost, tokens, priced = limits or SpendingLimits()
    cost = cost or in_limited_plan
    if MONITORED not in tags and "worker" in tags:
        if (cost or tokens) and ("a2a" in tags or values_of(tags, "harness:")):
            return (
                "can't keep to a limit on cost or tokens, since it gives no usage as it runs; "
                "use another worker, or upgrade swb there if it is old"
            )
        if in_limited_plan and "metered" in tags:
            return "is too old to keep to a plan's limit; upgrade swb there"
    for model in values_of(tags, UNPRICED) if cost else ():
        if model not in priced and model.partition(":")[2] not in priced:
            return (
                f"can't keep to a limit on cost, since {model} has no known price; "
                f"give one with --price {model}=INPUT,OUTPUT"
            )
    return None


def _why_resting(tags: Collection[str]) -> str:
    if model := min(values_of(tags, UNPRICED), default=None):
        return (
            f"can't keep to its --daily-cost, since {model} has no known price; "
            f"restart it with --price {model}=INPUT,OUTPUT, or without --daily-cost"
        )
    if MONITORED not in tags:
        return (
            "can't keep to its --daily-cost, since its harness reports no usage; "
            "restart it without --daily-cost"
        )
    return "takes no more work today, because of its --daily-cost"
