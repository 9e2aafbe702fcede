"""Writes a result as Markdown, PDF or PPTX, with the models and the cost noted."""

import os
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

from swb.planner import report
from swb.planner.shapes import Result
from swb.protocol.errors import InvalidArgument
from swb.protocol.text import counted, one_line
from swb.system.extras import needing_extra

_MODULES = {".md": None, ".markdown": None, ".pdf": "pdf", ".pptx": "slides"}


def check(path: Path) -> None:
    """Refuse a file that can't be written, before anything is spent on what goes in it."""
    _renderer(path)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InvalidArgument(f"Can't write {path}. Name a file in a folder that you may write to.")


def write(result: Result, path: Path) -> None:
    """The suffix picks the format. PDF and PPTX need the `export` extra."""
    if renderer := _renderer(path):
        from swb.planner.export import blocks

        content = renderer.render(*blocks.titled(result), _notes(result))
    else:
        content = markdown(result).encode()
    try:
        path.write_bytes(content)
    except OSError as error:
        raise InvalidArgument(f"Can't write {path}: {error.strerror}.") from None


def markdown(result: Result) -> str:
    """The answer, under a warning if it is partial or simulated, and then the notes."""
    warnings = [f"> **{_escaped(line)}**" for line in report.warnings(result)]
    answer = "\n\n".join(filter(None, [*warnings, result.answer]))
    notes = "\n".join(f"- {_escaped(line)}" for line in _notes(result))
    return f"{answer}\n\n---\n\n{notes}\n"


def _renderer(path: Path) -> ModuleType | None:
    if path.suffix.lower() not in _MODULES:
        raise InvalidArgument(f"Can't tell a format from {path.name!r}. Use .md, .pdf or .pptx.")
    if (module := _MODULES[path.suffix.lower()]) is None:
        return None
    with needing_extra("export"):
        return import_module(f"{__name__}.{module}")


def _notes(result: Result) -> list[str]:
    spend = [
        f"{row.role}: {row.model}, {counted(row.calls, 'call')}, {report.price(row)}"
        for row in result.spend
    ]
    lines = [*report.warnings(result), report.total(result), *spend, *result.notes]
    return [one_line(line, 600) for line in lines]


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~]", r"\\\g<0>", one_line(text, 600))
