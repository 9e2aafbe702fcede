"""What a command prints: tables and colour on a terminal, and one line of JSON elsewhere."""

import io
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from swb.api import present
from swb.node import Answer
from swb.protocol import view
from swb.protocol.errors import DaemonFailed, SwbError
from swb.protocol.framing import defuse
from swb.protocol.text import duration, one_line, printable

_COLOURS = {
    "green": "live connected direct acked completed confirmed active",
    "yellow": "idle provisional orphaned pending blocked stored offered",
    "cyan": "assigned in_progress",
    "red": "unreachable failed expired refused",
    "dim": "gone cancelled skipped released lapsed",
}
_ID = re.compile(r"[0-9A-Z]{26}")
_STYLES = {word: style for style, words in _COLOURS.items() for word in words.split()}


class Screen(NamedTuple):
    columns: int  # 0 asks for JSON.
    colour: bool = True


class Outcome(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str = ""

    def for_model(self) -> "Outcome":
        """Usually the same, and then nobody need ask whether a person or a model is reading."""
        return Outcome(self.exit_code, defuse(self.stdout), defuse(self.stderr))


def answered(answer: Answer, screen: Screen) -> Outcome:
    text = draw(answer.view(), screen) if screen.columns else present.as_json(answer) + "\n"
    return Outcome(answer.exit_code(), text)


def failed(error: SwbError, screen: Screen) -> Outcome:
    code = 1 if error.code in (SwbError.code, DaemonFailed.code) else 3
    stdout = "" if screen.columns else present.as_json(error.as_json()) + "\n"
    return Outcome(code, stdout, f"swb: {printable(str(error))}\n")


def draw(blocks: Iterable[view.Block], screen: Screen) -> str:
    """Peers wrote much of this text, so none of it is read as markup or reaches a terminal raw."""
    # Imported here so that agentd loads rich only if a person uses a terminal.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    output = io.StringIO()
    console = Console(
        file=output,
        width=max(screen.columns, 20),
        color_system="standard" if screen.colour else None,
    )
    for block in blocks:
        if isinstance(block, view.Table) and block.rows:
            table = Table(box=None, header_style="dim", pad_edge=False)
            rows = [[_cell(value) for value in row] for row in block.rows]
            for column, *cells in zip(block.columns, *rows, strict=False):
                # An id that is folded over two lines can't be copied.
                has_ids = any(_ID.fullmatch(cell) for cell in cells)
                table.add_column(printable(column).upper(), overflow="fold", no_wrap=has_ids)
            for cells in rows:
                table.add_row(*(Text(c, _STYLES.get(c.partition(",")[0], "")) for c in cells))
            console.print(table)
        elif isinstance(block, view.Table):
            console.print(Text(printable(block.when_empty), "dim"))
        else:
            line = block if isinstance(block, view.Line) else view.Line(block)
            text = Text(printable(line.text), line.style)
            for mark in line.marks:
                start, end = (len(printable(line.text[:place])) for place in mark)
                text.stylize("bold yellow", start, end)
            console.print(text, soft_wrap=True)
    return output.getvalue()


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        seconds = (datetime.now(UTC) - value).total_seconds()
        return f"{duration(seconds)} ago" if seconds > -1 else f"in {duration(-seconds)}"
    return "" if value is None else one_line(printable(str(value)), 500)
