"""Which of swb's hooks Codex trusts. It notes a hash of each under its file, event and position."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from swb.harnesses.install.files import has_our_entries
from swb.harnesses.install.obstacles import setting


def trust_in_hooks(folder: Path) -> list[bool]:
    """For each of swb's hooks, whether Codex would run it as it stands."""
    noted = setting(folder / "config.toml", "hooks", "state") or {}
    with suppress(AttributeError, KeyError, TypeError):
        return [
            any(
                state.get("trusted_hash") == digest and state.get("enabled", True)
                for home in (folder, folder.resolve())
                for state in [noted.get(f"{home}/hooks.json:{place}", {})]
            )
            for place, digest in _our_hooks(folder / "hooks.json")
        ]
    return [False]


def _our_hooks(path: Path) -> Iterator[tuple[str, str]]:
    for name, groups in setting(path, "hooks").items():
        event = re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
        for number, group in enumerate(groups):
            for place, handler in enumerate(group.get("hooks", [])):
                if has_our_entries(json.dumps(handler, sort_keys=True)):
                    yield f"{event}:{number}:{place}", _hash(event, group.get("matcher"), handler)


def _hash(event: str, matcher: str | None, handler: dict[str, Any]) -> str:
    defaults = {"async": False} if handler["type"] == "command" else {}
    hook = {"event_name": event, "hooks": [defaults | handler]}
    hook |= {"matcher": matcher} if matcher else {}
    text = json.dumps(hook, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return f"sha256:{sha256(text.encode(errors='replace')).hexdigest()}"
