"""What agentd and the worker both read of a `[workers.NAME]` table in config.toml."""

from typing import Annotated

from msgspec import Meta, Struct


class BaseProfile(Struct, omit_defaults=True):
    """The keys that agentd enforces when a team asks for a worker. The worker adds the rest."""

    dir: str | None = None
    start_from: list[str] | str = []
    count: Annotated[int, Meta(ge=0)] = 1
    worktree: bool = False


def profile_key(typed: str) -> str:
    return typed.lower().replace("-", "_").removesuffix("_")
