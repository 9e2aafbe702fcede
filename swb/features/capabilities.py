"""The tags by which work finds a session."""

from collections.abc import Iterable


def tags_of(model: str | None, declared: Iterable[str]) -> frozenset[str]:
    return frozenset(tag.lower() for tag in declared)
