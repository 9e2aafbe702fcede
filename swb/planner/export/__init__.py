"""Writes a result as Markdown, PDF or PPTX, with the models and the cost noted."""

import os
import re
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from swb.planner import report
from swb.planner.export import blocks
from swb.planner.export.blocks import Block, Paragraph, Text
from swb.planner.shapes import Result
from swb.protocol.errors import InvalidArgument
from swb.protocol.text import one_line
from swb.system.extras import needing_extra

Renderer = Callable[[Text, Sequence[Block], Sequence[str]], bytes]

_MODULES = {".md": None, ".markdown": None, ".pdf": "pdf", ".pptx": "slides"}


def check(path: Path) -> None:
    """Refuse a file that can't be written, before anything is spent on what goes in it."""
    _renderer(path)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidArgument(f"Can't write {path}. Name a file in a folder that you may write to.")


def write(result: Result, path: Path) -> None:
    """The suffix picks the format. PDF and PPTX need the `export` extra."""
    if render := _renderer(path):
        content = render(*_titled(result), _notes(result))
    else:
        content = markdown(result).encode()
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InvalidArgument(f"Can't write {path}: {error.strerror}.") from None


def marked_answer(result: Result) -> str:
    """The answer, under a warning if it is partial or simulated."""
    warnings = [f"> **{_escaped(line)}**" for line in report.warnings(result)]
    return "\n\n".join(filter(None, [*warnings, result.answer]))


def markdown(result: Result) -> str:
    notes = "\n".join(f"- {_escaped(line)}" for line in _notes(result))
    return f"{marked_answer(result)}\n\n---\n\n{notes}\n"


def _renderer(path: Path) -> Renderer | None:
    if path.suffix.lower() not in _MODULES:
        raise InvalidArgument(f"Can't tell a format from {path.name!r}. Use .md, .pdf or .pptx.")
    if (module := _MODULES[path.suffix.lower()]) is None:
        return None
    with needing_extra("export"):
        render: Renderer = import_module(f"{__name__}.{module}").render
    return render


def _titled(result: Result) -> tuple[Text, list[Block]]:
    title, body = blocks.plain(one_line(result.goal, 120)), blocks.parse(result.answer)
    match body:
        case [Paragraph(style="heading", level=1, text=title), *body]:
            pass
    warnings = [Text([blocks.Span(line, bold=True)]) for line in report.warnings(result)]
    return title, [*(Paragraph(warning, "quote") for warning in warnings), *body]


def _notes(result: Result) -> list[str]:
    spend = [
        f"{row.role}: {row.model}, {report.counted(row.calls, 'call')}, {report.price(row)}"
        for row in result.spend
    ]
    lines = [*report.warnings(result), report.total(result), *spend, *result.notes]
    return [one_line(line, 600) for line in lines]


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~]", r"\\\g<0>", one_line(text, 600))
