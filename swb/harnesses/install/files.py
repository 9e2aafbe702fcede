"""swb's entries in a harness's files: how to put them in, and how to take exactly those out.

An approval is offered once. `offered` names the entries that an earlier install put in a file, and
one of those that is missing was deleted by the user, so it isn't put back.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swb.harnesses.install import jsonc, toml
from swb.system.installation import LAUNCHER_FOLDER

MARK = "Written by `swb install`, which replaces it; `swb uninstall` removes it."
# Version 0.1 named its interpreter, and these files of its own folder.
_PINNED = re.compile(r"swb/thin/\w+\.py")
_OURS = re.compile(
    rf"{re.escape(LAUNCHER_FOLDER)}|{_PINNED.pattern}|by `swb install`"
    r'|"server": "swb"[^{}]*"tool": "hook"'
)
_STATE_DIR = "SWB_STATE_DIR"

Keys = tuple[str, ...]


class Untouchable(Exception):
    """The file is not what swb expects, so it stays as it is."""


@dataclass
class WholeFile:
    """A file that is swb's alone, and says so with `MARK`."""

    path: Path
    text: str

    def entries(self) -> list[str]:
        return []

    def ours(self, text: str) -> str:
        return text if MARK in text else ""

    def preexisting(self, text: str) -> list[str]:
        return []

    def installed(self, text: str, offered: Collection[str] = ()) -> str:
        if text and MARK not in text:
            raise Untouchable("swb did not write it. Move it away")
        return self.text

    def uninstalled(self, text: str, kept: list[str], offered: Collection[str] = ()) -> str | None:
        return None if MARK in text else text


class RuleFile(WholeFile):
    """A file of swb's approvals, in which the user may delete or change any."""

    def __init__(self, path: Path, header: str, rules: Sequence[str]) -> None:
        """Each rule ends in a line break."""
        super().__init__(path, header + "".join(rules))
        self._rules = list(rules)

    def entries(self) -> list[str]:
        return [rule.strip() for rule in self._rules]

    def installed(self, text: str, offered: Collection[str] = ()) -> str:
        fresh = super().installed(text)
        if not text:
            return "" if offered else fresh
        for withdrawn in set(offered) - set(self.entries()):
            text = text.replace(f"{withdrawn}\n", "")
        new = [r for r in self._rules if r.strip() not in offered and r.strip() not in text]
        return text + "\n" * (bool(new) and not text.endswith("\n")) + "".join(new)


@dataclass
class SharedFile:
    """A JSON or TOML file of the user's, in which swb has a server entry and items in lists."""

    path: Path
    lists: dict[Keys, list[Any]] = field(default_factory=dict)
    server_at: Keys = ()
    server: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # Top-level values that it must have.

    @property
    def has_only_rules(self) -> bool:
        """Then nothing in it shows whether swb or the user wrote them."""
        return not self.server and self.lists == self._rule_lists()

    def entries(self) -> list[str]:
        """A name for each event's hooks, and for each approval."""
        names = [_name(keys) for keys in self.lists if _holds_hooks(keys)]
        names += [_rule_name(rule) for rules in self._rule_lists().values() for rule in rules]
        return names + list(self.server.get("tools", ()))

    def ours(self, text: str) -> str:
        """Our server and hooks, as text to search. Empty if there are none."""
        try:
            held = [self.held_server(text), *self.held_hooks(text).values()]
        except Untouchable:
            return text if has_our_entries(text) else ""
        return str(held) if any(held) else ""

    def preexisting(self, text: str) -> list[str]:
        """What the user already has of the things that `uninstalled` would otherwise remove."""
        document = self._parse(text)
        found = [_name(keys) for keys in self._containers() if _at(document, keys) is not None]
        found += [key for key in self.defaults if key in document]
        for keys, items in () if _is_ours(document) else self.lists.items():
            held = _at(document, keys) or []
            found += [item for item in items if isinstance(item, str) and item in held]
        return found

    def installed(self, text: str, offered: Collection[str] = ()) -> str:
        document = self.defaults | self._parse(text)
        for keys, items in self.lists.items():
            if _holds_hooks(keys):
                _replace_ours(_ensure_list(document, keys), items)
        withdrawn = set(offered) - set(self.entries())
        for keys, rules in self._rule_lists().items():
            held = _at(document, keys) or []
            held[:] = [rule for rule in held if _rule_name(rule) not in withdrawn]
            if new := [r for r in rules if r not in held and _rule_name(r) not in offered]:
                _ensure_list(document, keys).extend(new)
        if self.server:
            servers = _ensure_table(document, self.server_at)
            if "swb" not in servers:
                servers["swb"] = self.server
            elif isinstance(servers["swb"], dict) and _is_ours(servers["swb"]):
                _update(servers["swb"], self.server, offered)
            else:
                raise Untouchable("it has another MCP server named swb. Rename or remove that")
        return self._render(text, document)

    def uninstalled(self, text: str, kept: list[str], offered: Collection[str] = ()) -> str | None:
        document = self._parse(text)
        if not (kept or offered or _is_ours(document)):
            return text  # No sign of an install, so a rule that looks like ours is the user's.
        for keys, items in self.lists.items():
            held = _at(document, keys) or []
            rules = [*items, *(item for item in held if _rule_name(item) in offered)]
            _remove_ours(held, also=[item for item in rules if item not in kept])
        if self.server and _is_ours(_at(document, (*self.server_at, "swb"))):
            del _at(document, self.server_at)["swb"]
        if document == self._parse(text):
            return text
        for keys in sorted(self._containers(), key=len, reverse=True):
            if _at(document, keys) in ({}, []) and _name(keys) not in kept:
                del _at(document, keys[:-1])[keys[-1]]
        if document == self.defaults:  # With anything else in it, the file still needs them.
            document = {key: value for key, value in document.items() if key in kept}
        text = self._render(text, document)
        existed = str(self.path) in kept or self.path.is_symlink()
        return None if text.strip() in ("", "{}") and not existed else text

    def pinned_state_dir(self, text: str) -> str | None:
        """The state folder in a server entry of version 0.1's: empty for the usual one."""
        server = self.held_server(text)
        if not (server and is_pinned(str(server))):
            return None
        return str(_at(server, (_variables_key(server), _STATE_DIR)) or "")

    def held_server(self, text: str) -> dict[str, Any] | None:
        """Our server entry, as the harness reads it."""
        server = _at(self._parse(text), (*self.server_at, "swb")) if self.server else None
        return server if isinstance(server, dict) and _is_ours(server) else None

    def held_hooks(self, text: str) -> dict[str, list[Any]]:
        """Our hooks as the harness reads them, by the names that `entries` gives."""
        document = self._parse(text)
        return {
            _name(keys): list(_our_handlers(_at(document, keys) or []))
            for keys in self.lists
            if _holds_hooks(keys)
        }

    def _rule_lists(self) -> dict[Keys, list[Any]]:
        return {keys: items for keys, items in self.lists.items() if not _holds_hooks(keys)}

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


def has_our_entries(text: str) -> bool:
    return bool(_OURS.search(text))


def is_pinned(text: str) -> bool:
    """Whether it has entries of version 0.1's, which work only while that installation stays."""
    return bool(_PINNED.search(text))


def _holds_hooks(keys: Keys) -> bool:
    return keys[0] == "hooks"


def _rule_name(rule: Any) -> str:
    return rule if isinstance(rule, str) else json.dumps(rule, default=str, sort_keys=True)


def _ensure_list(document: Any, keys: Keys) -> Any:
    return _ensure_table(document, keys[:-1]).setdefault(keys[-1], [])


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


def _our_handlers(held: list[Any]) -> Iterator[Any]:
    for item in filter(_is_ours, held):
        group = item.get("hooks") if isinstance(item, dict) else None
        yield from _our_handlers(group) if isinstance(group, list) else [item]


def _replace_ours(held: list[Any], items: list[Any]) -> None:
    """A new hook takes the place of an old one, since Codex trusts each hook by its position."""
    new = [item for item in items if item not in held]
    for place, item in enumerate(held):
        if new and item not in items and isinstance(item, dict) and _is_ours(item):
            group, ours = item.get("hooks"), new[0].get("hooks")
            if not isinstance(group, list) or all(map(_is_ours, group)):
                held[place] = new.pop(0)
            elif ours and item.get("matcher") == new[0].get("matcher"):
                # The user has added a handler of their own to our group.
                _replace_ours(group, ours)
                items = [*items, item]
                del new[0]
    _remove_ours(held, spare=items)
    held += new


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


def _update(held: dict[str, Any], wanted: dict[str, Any], offered: Collection[str]) -> None:
    """Set how our server starts. For the rest, such as approvals, the user's choices win."""
    variables = _variables_key(held)
    if is_pinned(str(held)) and _at(held, (variables, _STATE_DIR)):
        del held[variables][_STATE_DIR]  # The launcher has it now.
        if not held[variables]:
            del held[variables]
    for key, value in wanted.items():
        theirs: Any = held.get(key)
        if key == "tools":
            theirs = theirs if isinstance(theirs, dict) else {}
            for withdrawn in set(offered) - value.keys():
                theirs.pop(withdrawn, None)
            if new := {tool: rule for tool, rule in value.items() if tool not in offered}:
                held[key] = new | theirs
        elif key in ("command", "args") or type(theirs) is not type(value):
            held[key] = value
        elif isinstance(theirs, dict):
            held[key] = value | theirs
        elif isinstance(theirs, list):
            theirs.extend([item for item in value if item not in theirs])
