"""What a model was used for, and what that cost."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from swb.protocol.ids import Count


class Usage(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    model: Annotated[str, Meta(max_length=200)]
    input_tokens: Count = 0
    output_tokens: Count = 0
    cost_usd: Annotated[float, Meta(ge=0, le=1e9)] | None = None  # None if it has no known price.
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
    return tuple(
        Usage(
            model,
            sum(each.input_tokens for each in group),
            sum(each.output_tokens for each in group),
            total_usd(group) if priced else None,
            sum(each.calls for each in group),
        )
        for (model, priced), group in groups.items()
    )
