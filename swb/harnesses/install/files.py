"""swb's share of a harness's files: how to put it in, and how to take exactly that out again."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import tomlkit

from swb.harnesses.install import jsonc

MARK = "Written by `swb install`, which replaces it; `swb uninstall` removes it."
# Finds our entries whichever copy of swb wrote them, so that a moved swb replaces them.
_OURS = re.compile(r'swb/thin/\w+\.py|"server": "swb"|by `swb install`')

Keys = tuple[str, ...]


class Untouchable(Exception):
    """The file is not what swb expects, so it stays as it is."""


@dataclass
class WholeFile:
    """A file that is swb's alone, and says so with `MARK`."""

    path: Path
    text: str

    def found(self, text: str) -> list[str]:
        return []

    def installed(self, text: str) -> str:
        if text and MARK not in text:
            raise Untouchable("swb did not write it. Move it away")
        return self.text

    def uninstalled(self, text: str, found: list[str]) -> str | None:
        return None if MARK in text else text


@dataclass
class SharedFile:
    """A JSON or TOML file of the user's, in which swb has a server entry and items in lists."""

    path: Path
    lists: dict[Keys, list[Any]] = field(default_factory=dict)
    server_at: Keys = ()
    server: dict[str, Any] = field(default_factory=dict)

    def found(self, text: str) -> list[str]:
        """What the user already has of the things that `uninstalled` would otherwise remove."""
        document = self._parse(text)
        found = [_name(keys) for keys in self._containers() if _at(document, keys) is not None]
        for keys, items in self.lists.items():
            held = _at(document, keys) or []
            found += [item for item in items if isinstance(item, str) and item in held]
        return found

    def installed(self, text: str) -> str:
        document = self._parse(text)
        for keys, items in self.lists.items():
            held = self._made(document, keys[:-1])
            if keys[-1] not in held:
                held[keys[-1]] = items
                continue
            # Current items keep their place, since Codex trusts a hook by its position.
            _remove_ours(held[keys[-1]], spare=items)
            for item in items:
                if item not in held[keys[-1]]:
                    held[keys[-1]].append(item)
        if self.server:
            servers = self._made(document, self.server_at)
            if "swb" not in servers:
                servers["swb"] = self.server
            elif _is_ours(servers["swb"]):
                _update(servers["swb"], self.server)
            else:
                raise Untouchable("it has another MCP server named swb. Rename or remove that")
        return self._render(text, document)

    def uninstalled(self, text: str, found: list[str]) -> str | None:
        document = self._parse(text)
        for keys, items in self.lists.items():
            held = _at(document, keys) or []
            _remove_ours(held, also=[item for item in items if item not in found])
        if self.server and _is_ours(_at(document, (*self.server_at, "swb"))):
            del _at(document, self.server_at)["swb"]
        if document == self._parse(text):
            return text
        for keys in sorted(self._containers(), key=len, reverse=True):
            if _at(document, keys) in ({}, []) and _name(keys) not in found:
                del _at(document, keys[:-1])[keys[-1]]
        text = self._render(text, document)
        return None if text.strip() in ("", "{}") and str(self.path) not in found else text

    def _containers(self) -> set[Keys]:
        paths = [*self.lists, self.server_at]
        return {keys[:depth] for keys in paths for depth in range(1, len(keys) + 1)}

    def _parse(self, text: str) -> Any:
        document: Any
        try:
            if self.path.suffix == ".toml":
                document = tomlkit.parse(text)
            else:
                document = jsonc.loads(text) if text.strip() else {}
        except (ValueError, RecursionError, tomlkit.exceptions.TOMLKitError) as error:
            raise Untouchable(f"it can't be parsed ({error}). Correct it") from None
        for keys in sorted({(), *self._containers()}, key=len):
            kind, word = (list, "a list") if keys in self.lists else (dict, "a table")
            holder = _at(document, keys[:-1]) if keys else None
            if (not keys or keys[-1] in (holder or ())) and not isinstance(
                _at(document, keys), kind
            ):
                raise Untouchable(f"{_name(keys) or 'its top level'} is not {word}. Correct it")
        return document

    def _made(self, document: Any, keys: Keys) -> Any:
        for key in keys:
            if key not in document:
                document[key] = tomlkit.table(True) if self.path.suffix == ".toml" else {}
            document = document[key]
        return document

    def _render(self, text: str, document: Any) -> str:
        if self.path.suffix != ".toml":
            return jsonc.rewrite(text if text.strip() else "{}\n", document)
        lines = list(_with_comments(text.splitlines(), tomlkit.dumps(document).splitlines()))
        if lines == text.splitlines():
            return text
        newline = "\r\n" if "\r\n" in text else "\n"
        ending = text[len(text.rstrip("\r\n")) :] if text else newline
        return newline.join(lines).rstrip("\r\n") + ending


def _with_comments(old: list[str], new: list[str]) -> Iterator[str]:
    """tomlkit counts the comments below a table as part of it, and drops them with it."""
    for change, i, j, k, m in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        yield from new[k:m]
        if change != "equal":
            yield from (line for line in old[i:j] if line.lstrip().startswith("#"))


def _name(keys: Keys) -> str:
    return ".".join(keys)


def _at(document: Any, keys: Keys) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _is_ours(value: Any) -> bool:
    return bool(_OURS.search(json.dumps(value, default=str)))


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


def _update(held: dict[str, Any], wanted: dict[str, Any]) -> None:
    for key, value in wanted.items():
        if isinstance(value, dict) and isinstance(held.get(key), dict):
            _update(held[key], value)
        elif held.get(key) != value:
            held[key] = value
