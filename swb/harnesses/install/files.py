"""swb's entries in a harness's files: how to put them in, and how to take exactly those out."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swb.harnesses.install import jsonc, toml

MARK = "Written by `swb install`, which replaces it; `swb uninstall` removes it."
# Finds our entries whichever copy of swb wrote them, so that a moved swb replaces them.
_OURS = re.compile(r'swb/thin/\w+\.py|"server": "swb"[^{}]*"tool": "hook"|by `swb install`')
_STATE_DIR = "SWB_STATE_DIR"

Keys = tuple[str, ...]


class Untouchable(Exception):
    """The file is not what swb expects, so it stays as it is."""


@dataclass
class WholeFile:
    """A file that is swb's alone, and says so with `MARK`."""

    path: Path
    text: str

    def preexisting(self, text: str) -> list[str]:
        return []

    def installed(self, text: str) -> str:
        if text and MARK not in text:
            raise Untouchable("swb did not write it. Move it away")
        return self.text

    def uninstalled(self, text: str, kept: list[str]) -> str | None:
        return None if MARK in text else text


@dataclass
class SharedFile:
    """A JSON or TOML file of the user's, in which swb has a server entry and items in lists."""

    path: Path
    lists: dict[Keys, list[Any]] = field(default_factory=dict)
    server_at: Keys = ()
    server: dict[str, Any] = field(default_factory=dict)

    def preexisting(self, text: str) -> list[str]:
        """What the user already has of the things that `uninstalled` would otherwise remove."""
        document = self._parse(text)
        found = [_name(keys) for keys in self._containers() if _at(document, keys) is not None]
        for keys, items in () if _is_ours(document) else self.lists.items():
            held = _at(document, keys) or []
            found += [item for item in items if isinstance(item, str) and item in held]
        return found

    def installed(self, text: str) -> str:
        document = self._parse(text)
        for keys, items in self.lists.items():
            held = _ensure_table(document, keys[:-1]).setdefault(keys[-1], [])
            # Current items keep their place, since Codex trusts a hook by its position.
            _remove_ours(held, spare=items)
            held += [item for item in items if item not in held]
        if self.server:
            servers = _ensure_table(document, self.server_at)
            if "swb" not in servers:
                servers["swb"] = self.server
            elif isinstance(servers["swb"], dict) and _is_ours(servers["swb"]):
                _update(servers["swb"], self.server)
            else:
                raise Untouchable("it has another MCP server named swb. Rename or remove that")
        return self._render(text, document)

    def uninstalled(self, text: str, kept: list[str]) -> str | None:
        document = self._parse(text)
        if not (kept or _is_ours(document)):
            return text  # No sign of an install, so a rule that looks like ours is the user's.
        for keys, items in self.lists.items():
            held = _at(document, keys) or []
            _remove_ours(held, also=[item for item in items if item not in kept])
        if self.server and _is_ours(_at(document, (*self.server_at, "swb"))):
            del _at(document, self.server_at)["swb"]
        if document == self._parse(text):
            return text
        for keys in sorted(self._containers(), key=len, reverse=True):
            if _at(document, keys) in ({}, []) and _name(keys) not in kept:
                del _at(document, keys[:-1])[keys[-1]]
        text = self._render(text, document)
        existed = str(self.path) in kept or self.path.is_symlink()
        return None if text.strip() in ("", "{}") and not existed else text

    def state_dir(self, text: str) -> str | None:
        """The state folder that our server entry names: empty for the usual, None if no entry."""
        server = _at(self._parse(text), (*self.server_at, "swb")) if self.server else None
        if not (isinstance(server, dict) and _is_ours(server)):
            return None
        return str(_at(server, (_variables_key(server), _STATE_DIR)) or "")

    def _containers(self) -> set[Keys]:
        paths = [*self.lists, self.server_at]
        return {keys[:depth] for keys in paths for depth in range(1, len(keys) + 1)}

    def _parse(self, text: str) -> Any:
        document: Any
        try:
            if self.path.suffix == ".toml":
                document = toml.loads(text)
            else:
                document = jsonc.loads(text) if text.strip() else {}
        except (ValueError, RecursionError) as error:
            raise Untouchable(f"it can't be parsed ({error}). Correct it") from None
        for keys in sorted({(), *self._containers()}, key=len):
            kind, word = (list, "a list") if keys in self.lists else (dict, "a table")
            holder = _at(document, keys[:-1]) if keys else None
            is_present = not keys or keys[-1] in (holder or ())
            if is_present and not isinstance(_at(document, keys), kind):
                raise Untouchable(f"{_name(keys) or 'its top level'} is not {word}. Correct it")
        return document

    def _render(self, text: str, document: Any) -> str:
        try:
            if self.path.suffix == ".toml":
                return toml.rewrite(text, document)
            return jsonc.rewrite(text if text.strip() else "{}\n", document)
        except ValueError as error:
            remedy = "Write each table under a [header] of its own"
            raise Untouchable(f"it can't be edited safely ({error}). {remedy}") from None


def _ensure_table(document: Any, keys: Keys) -> Any:
    for key in keys:
        document = document.setdefault(key, {})
    return document


def _name(keys: Keys) -> str:
    return ".".join(keys)


def _at(document: Any, keys: Keys) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _is_ours(value: Any) -> bool:
    return bool(_OURS.search(json.dumps(value, default=str, sort_keys=True)))


def _remove_ours(held: list[Any], *, spare: Any = (), also: Any = ()) -> None:
    for index, item in reversed(list(enumerate(held))):
        if item in spare or not (item in also or _is_ours(item)):
            continue
        # The user may have added a handler of their own to our group.
        handlers = item.get("hooks") if isinstance(item, dict) else None
        if isinstance(handlers, list):
            _remove_ours(handlers)
        if not handlers:
            del held[index]


def _variables_key(server: Any) -> str:
    return "environment" if "environment" in server else "env"


def _update(held: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Set how our server starts. For the rest, such as approvals, the user's choices win."""
    variables = _variables_key(held)
    if _at(held, (variables, _STATE_DIR)) and variables not in wanted:
        del held[variables][_STATE_DIR]
        if not held[variables]:
            del held[variables]
    for key, value in wanted.items():
        theirs: Any = held.get(key)
        if key in ("command", "args") or type(theirs) is not type(value):
            held[key] = value
        elif key == variables:
            theirs.update(value)
        elif isinstance(theirs, dict):
            held[key] = value | theirs
        elif isinstance(theirs, list):
            theirs.extend([item for item in value if item not in theirs])
