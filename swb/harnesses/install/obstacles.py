"""Settings of the user's that keep a harness from using its wiring. `swb doctor` reports them."""

import json
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from swb.harnesses.install import jsonc


class Obstacle(NamedTuple):
    problem: str
    remedy: str


def setting(path: Path, *keys: str) -> Any:
    """A value in a JSON or TOML file. None if it, or the file, is missing."""
    with suppress(OSError, ValueError, RecursionError, KeyError, TypeError):
        text = path.read_text("utf-8-sig")
        value = tomllib.loads(text) if path.suffix == ".toml" else jsonc.loads(text)
        for key in keys:
            value = value[key]
        return value
    return None


def switch(paths: Iterable[Path], keys: str, off: bool, what: str) -> Iterator[Obstacle]:
    """A setting such as `a.b`, which turns something off. The first file that has it decides."""
    for path in paths:
        if (value := setting(path, *keys.split("."))) is not None:
            if value is off:
                yield Obstacle(f"{what} switched off", f"Take `{keys}` out of {path}.")
            return


def server_listed(path: Path, *keys: str) -> Iterator[Obstacle]:
    """A list of the MCP servers that are not to start."""
    if isinstance(names := setting(path, *keys), list) and "swb" in names:
        yield Obstacle("its MCP server is switched off", f"Take swb out of `{keys[-1]}` in {path}.")


def loose_json(path: Path) -> Iterator[Obstacle]:
    """For a file that swb can edit with comments in it, and its harness then can't read."""
    if setting(path) is not None:
        try:
            json.loads(path.read_text("utf-8-sig"))
        except ValueError as error:
            remedy = "Take out its comments and trailing commas."
            yield Obstacle(f"it can't read {path} ({error})", remedy)
