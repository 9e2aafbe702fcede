"""Edits JSON, with or without comments, so that every byte that needn't change stays."""

import json
import re
from dataclasses import dataclass
from typing import Any

_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*.*?\*/", re.S)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_BETWEEN = re.compile(r"[\s,:]*")


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


@dataclass
class _Member:
    key: str | int
    start: int
    value_start: int
    end: int


def loads(text: str) -> Any:
    return _Source(text).value


def rewrite(text: str, wanted: Any) -> str:
    """Make `text` hold `wanted`, by one small edit after another."""
    while (source := _Source(text)).value != wanted:
        text = source.edit(source.skip(0), source.value, wanted)
    return text


def _blank(pattern: re.Pattern[str], text: str) -> str:
    """Turn matches outside strings into spaces, so that positions stay as they were."""
    return pattern.sub(lambda match: match[1] or " " * len(match[0]), text)


class _Source:
    def __init__(self, text: str) -> None:
        self.text = self.code = self.plain = text
        try:
            self.value = _DECODER.decode(text)  # Blanking is slow, and the largest files need none.
        except ValueError:
            self.code = _blank(_COMMENT, text)
            self.plain = _blank(_TRAILING_COMMA, self.code)
            self.value = _DECODER.decode(self.plain)
        indented = re.search(r'^([ \t]+)"', text, re.M)
        self.step = indented[1] if indented else "  "
        self.newline = "\r\n" if "\r\n" in text else "\n"

    def skip(self, at: int) -> int:
        between = _BETWEEN.match(self.plain, at)
        assert between
        return between.end()

    def edit(self, start: int, held: Any, wanted: Any) -> str:
        """The text with the first difference mended in the value that begins at `start`."""
        if not (isinstance(held, dict | list) and isinstance(wanted, type(held))):
            end = _DECODER.raw_decode(self.plain, start)[1]
            return self.text[:start] + json.dumps(wanted, ensure_ascii=False) + self.text[end:]
        members, close = self.members(start)
        old, new = _items(held), _items(wanted)
        # Of repeated keys, the last counts.
        for key, member in {member.key: member for member in members}.items():
            if key in new and old[key] == new[key]:
                continue
            if key not in new or (isinstance(held, list) and len(old) > len(new)):
                return self.without(member, start, close)
            return self.edit(member.value_start, old[key], new[key])
        key = next(key for key in new if key not in old)
        return self.extended(start, members, close, key, new[key])

    def members(self, start: int) -> tuple[list[_Member], int]:
        members: list[_Member] = []
        at = self.skip(start + 1)
        while self.plain[at] not in "]}":
            key, value_start = len(members), at
            if self.plain[start] == "{":
                key, key_end = _DECODER.raw_decode(self.plain, at)
                value_start = self.skip(key_end)
            end = _DECODER.raw_decode(self.plain, value_start)[1]
            members.append(_Member(key, at, value_start, end))
            at = self.skip(end)
        return members, at

    def extended(
        self, start: int, members: list[_Member], close: int, key: str | int, value: Any
    ) -> str:
        text = self.text
        label = f"{json.dumps(key)}: " if isinstance(key, str) else ""
        if members and "\n" not in text[start:close]:
            end = members[-1].end
            return f"{text[:end]}, {label}{json.dumps(value, ensure_ascii=False)}{text[end:]}"
        outer = self.newline + self.indent_at(start)
        inner = self.newline + self.indent_at(members[-1].start) if members else outer + self.step
        pretty = json.dumps(value, indent=self.step, ensure_ascii=False)
        added = inner + label + pretty.replace("\n", inner)
        after_comments = len(text[:close].rstrip())
        head, tail = text[:after_comments], text[after_comments:]
        if not members:
            return head + added + outer + text[close:]
        end = members[-1].end
        if "," in self.code[end:close]:
            return f"{head}{added},{tail}"
        return f"{head[:end]},{head[end:]}{added}{tail}"

    def without(self, member: _Member, start: int, close: int) -> str:
        text = self.text
        head, tail = text[: member.start], text[member.end :]
        if (comma := self.code.find(",", member.end, self.skip(member.end))) >= 0:
            tail = text[member.end : comma] + text[comma + 1 :]
        elif (comma := self.code.rfind(",", start, member.start)) >= 0:
            head = head[:comma] + head[comma + 1 :]
        elif not (text[start + 1 : member.start] + text[member.end : close]).strip():
            return text[: start + 1] + text[close:]
        # The line break in front may be what ends a comment.
        if tail.startswith(("\n", "\r\n")) or not head.rstrip(" \t").endswith("\n"):
            head = head.rstrip()
        return head + tail

    def indent_at(self, at: int) -> str:
        line = self.text[self.text.rfind("\n", 0, at) + 1 : at]
        return line[: len(line) - len(line.lstrip())]


def _items(container: Any) -> dict[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))
