"""Edits TOML by dropping whole tables and adding new ones at the end.

tomlkit's own editing moves comments, and can move a key that follows a dotted one into another
table, so here it only writes what is new.
"""

import re
import tomllib
from typing import Any

import tomlkit

loads = tomllib.loads

# A table from its header to its last key, with the blank line above. Comments below it stay.
_TABLE = re.compile(
    r"(?:^\r?\n)?^[ \t]*\[.*\n(?:(?:[ \t]*(?:#.*)?\r?\n)*[ \t]*[^\s#\[].*\n)*", re.M
)


def rewrite(text: str, wanted: dict[str, Any]) -> str:
    """Make `text` hold `wanted`. Raises ValueError if that takes more than these edits."""
    held = loads(text)
    if held == wanted:
        return text
    newline = "\r\n" if "\r\n" in text else "\n"

    def unless_unwanted(table: re.Match[str]) -> str:
        try:
            alone = loads(table[0])
        except ValueError:
            return table[0]  # It only looks like a table, inside some long string or array.
        return "" if _is_within(alone, held) and not _is_within(alone, wanted) else table[0]

    edited = _TABLE.sub(unless_unwanted, text if text.endswith("\n") else text + newline)
    for key in held.keys() & wanted.keys():
        if held[key] != wanted[key]:
            edited = _with_inline(edited, key, wanted[key])
    if added := tomlkit.dumps(_missing(loads(edited), wanted)):
        edited = edited * bool(text) + ("\n" * bool(text) + added).replace("\n", newline)
    if text and not text.endswith("\n"):
        edited = edited.removesuffix(newline)
    if loads(edited) != wanted:
        raise ValueError("the edit would change other settings")
    return edited


def _is_within(part: Any, whole: Any) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(key in whole and _is_within(value, whole[key]) for key, value in part.items())
    if isinstance(part, list) and isinstance(whole, list) and part and isinstance(part[0], dict):
        return all(item in whole for item in part)
    return bool(part == whole)


def _missing(held: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    missing = {}
    for key, value in wanted.items():
        if key not in held:
            missing[key] = value
        elif held[key] != value and isinstance(value, dict):
            missing[key] = _missing(held[key], value)
        elif held[key] != value and isinstance(value, list):
            missing[key] = [item for item in value if item not in held[key]]
    return missing


def _with_inline(text: str, key: str, value: Any) -> str:
    """Such as `hooks = []`, to which no table may be added."""
    first_table = _TABLE.search(text)
    pattern = re.compile(rf"^{re.escape(key)}[ \t]*=[ \t]*([\[{{].*[\]}}])", re.M)
    line = pattern.search(text, 0, first_table.start() if first_table else len(text))
    if line is None:
        return text
    holder = tomlkit.array()
    holder.append(value)
    return text[: line.start(1)] + holder.as_string()[1:-1] + text[line.end(1) :]
