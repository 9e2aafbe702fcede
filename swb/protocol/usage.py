"""What a model was used for, and what that cost."""

from collections.abc import Collection, Iterable
from typing import Annotated

from msgspec import Meta, Struct

from swb.protocol.ids import Count

_MOST_USD = 1e9
_MOST_COUNTED = 2**53 - 1


class Usage(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    model: Annotated[str, Meta(max_length=200)]
    input_tokens: Count = 0
    output_tokens: Count = 0
    cost_usd: Annotated[float, Meta(ge=0, le=_MOST_USD)] | None = None  # None if it is unknown.
    calls: Count = 1


def total_tokens(usage: Iterable[Usage]) -> int:
    return sum(each.input_tokens + each.output_tokens for each in usage)


def total_usd(usage: Iterable[Usage]) -> float:
    """Leaves out the calls that have no known price."""
    return sum(each.cost_usd or 0 for each in usage)


def by_model(usage: Iterable[Usage]) -> tuple[Usage, ...]:
    # Unpriced calls are kept apart, so that they neither pass for free nor hide a known cost.
    groups: dict[tuple[str, bool], list[Usage]] = {}
    for each in usage:
        groups.setdefault((each.model, each.cost_usd is not None), []).append(each)
    # A sum stops at the most that a field may hold, or no client could decode it.
    return tuple(
        Usage(
            model,
            min(sum(each.input_tokens for each in group), _MOST_COUNTED),
            min(sum(each.output_tokens for each in group), _MOST_COUNTED),
            min(total_usd(group), _MOST_USD) if priced else None,
            min(sum(each.calls for each in group), _MOST_COUNTED),
        )
        for (model, priced), group in groups.items()
    )


def cost_in_dollars(usage: Collection[Usage]) -> str:
    """Never passes an unknown cost off as zero, or a part of the cost as the whole."""
    if all(each.cost_usd is None for each in usage):
        return "cost unknown"
    is_whole = all(each.cost_usd is not None for each in usage)
    return f"${total_usd(usage):.4f}{'' if is_whole else ' + unknown'}"
