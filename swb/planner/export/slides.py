"""A PPTX deck. Each heading starts a slide, and what doesn't fit goes on to another.

The file holds no layout that a viewer would redo, so heights are estimated from text widths.
"""

import io
import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from msgspec.structs import replace
from pptx import Presentation
from pptx.enum.text import MSO_AUTO_SIZE, PP_ALIGN
from pptx.oxml.ns import qn
from pptx.util import Pt
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text as RichText

from swb.planner.export.blocks import Block, Paragraph, Span, Table, Text, plain

# All lengths are in points.
SLIDE_WIDTH, SLIDE_HEIGHT, MARGIN = 960, 540, 48
WIDTH, TOP, BOTTOM = SLIDE_WIDTH - 2 * MARGIN, 112, SLIDE_HEIGHT - 32
INDENT, GAP, PADDING = 30, 8, 8
BODY_SIZE, SMALL_SIZE = 18, 14
LINE_SPACING = 1.25
LETTER_WIDTH, CODE_LETTER_WIDTH = 0.56, 0.62
"""As shares of the type size. They err on the wide side, as the viewer picks the font."""

_TITLE_LAYOUT, _TITLE_ONLY_LAYOUT = 0, 5
_ALIGNS = {"left": PP_ALIGN.LEFT, "center": PP_ALIGN.CENTER, "right": PP_ALIGN.RIGHT}
_WRAPPER = Console()


def render(title: Text, blocks: Sequence[Block], notes: Sequence[str]) -> bytes:
    deck = _Deck(title, notes)
    for block in blocks:
        if isinstance(block, Table):
            deck.add_table(block)
        elif block.style == "heading":
            deck.add_heading(block.text)
        else:
            deck.add_paragraph(block)
    file = io.BytesIO()
    deck.file.save(file)
    return file.getvalue()


class _Deck:
    def __init__(self, title: Text, notes: Sequence[str]) -> None:
        self.file: Any = Presentation()
        self.file.slide_width, self.file.slide_height = Pt(SLIDE_WIDTH), Pt(SLIDE_HEIGHT)
        self.file.core_properties.title = str(title)[:255]
        self.file.core_properties.last_modified_by = self.file.core_properties.comments = ""
        self._heading = title
        self._new_slide(_TITLE_LAYOUT, top=90, height=200, size=40)
        subtitle = self._slide.placeholders[1]
        _place(subtitle, top=310, height=BOTTOM - 310)
        _write(subtitle.text_frame.paragraphs[0], plain("\n".join(notes)), SMALL_SIZE)
        self._top = math.inf

    def add_heading(self, heading: Text) -> None:
        self._heading = heading
        self._new_slide()

    def add_paragraph(self, block: Paragraph) -> None:
        code = block.style == "code"
        size = SMALL_SIZE if code else BODY_SIZE
        indent = INDENT * (block.level + (block.style == "quote"))
        letters = (WIDTH - indent - 2 * PADDING) / (CODE_LETTER_WIDTH if code else LETTER_WIDTH)
        for piece, height in _pieces(block.text, letters / size, size, BOTTOM - TOP - GAP):
            if self._top + height + GAP > BOTTOM:
                self._new_slide()
            paragraph = self._new_paragraph(height + GAP)
            _write(paragraph, piece, size, italic=block.style == "quote")
            paragraph.space_after = Pt(GAP)
            _indent(paragraph, indent, block.marker)
            block = replace(block, marker="")

    def add_table(self, table: Table) -> None:
        size = max(7, min(SMALL_SIZE, 100 // len(table.aligns)))
        widths = _column_widths(table, size)
        header, *body = [piece for row in table.rows for piece in _row_pieces(row, widths, size)]
        if self._top + header[1] + sum(height for _, height in body[:3]) > BOTTOM:
            self._new_slide()
        page = [header]
        for row in body:
            if self._top + sum(height for _, height in [*page, row]) > BOTTOM:
                self._draw_table(page, table.aligns, widths, size)
                self._new_slide()
                page = [header]
            page.append(row)
        self._draw_table(page, table.aligns, widths, size)

    def _new_slide(
        self, layout: int = _TITLE_ONLY_LAYOUT, top: int = 24, height: int = 80, size: int = 28
    ) -> None:
        self._slide = self.file.slides.add_slide(self.file.slide_layouts[layout])
        title = self._slide.shapes.title
        _place(title, top, height)
        paragraph = title.text_frame.paragraphs[0]
        paragraph.alignment = PP_ALIGN.RIGHT if self._heading.rtl else PP_ALIGN.LEFT
        _write(paragraph, self._heading, size if cell_len(str(self._heading)) < 90 else size * 0.7)
        if layout == _TITLE_LAYOUT:
            paragraph.alignment = PP_ALIGN.CENTER
        self._top = TOP
        self._box: Any = None

    def _new_paragraph(self, height: float) -> Any:
        if self._box is None:
            self._box = self._slide.shapes.add_textbox(Pt(MARGIN), Pt(self._top), Pt(WIDTH), 0)
            self._box.text_frame.word_wrap = True
            self._box.text_frame.auto_size = MSO_AUTO_SIZE.NONE
            paragraph = self._box.text_frame.paragraphs[0]
        else:
            paragraph = self._box.text_frame.add_paragraph()
        self._box.height += Pt(height)
        self._top += height
        return paragraph

    def _draw_table(
        self,
        rows: Sequence[tuple[Sequence[Text], float]],
        aligns: Sequence[str],
        widths: Sequence[float],
        size: float,
    ) -> None:
        table = self._slide.shapes.add_table(
            len(rows), len(widths), Pt(MARGIN), Pt(self._top), Pt(WIDTH), 0
        ).table
        for column, width in zip(table.columns, widths, strict=True):
            column.width = Pt(width)
        for row, (texts, height) in zip(table.rows, rows, strict=True):
            row.height = Pt(height)
            self._top += height
            for cell, text, align in zip(row.cells, texts, aligns, strict=True):
                paragraph = cell.text_frame.paragraphs[0]
                _write(paragraph, text, size)
                paragraph.alignment = _ALIGNS.get(align, paragraph.alignment)
        self._top += 2 * GAP
        self._box = None


def _place(shape: Any, top: float, height: float) -> None:
    shape.left, shape.top, shape.width, shape.height = map(Pt, (MARGIN, top, WIDTH, height))


def _write(paragraph: Any, text: Text, size: float, *, italic: bool = False) -> None:
    paragraph.font.size = Pt(size)
    paragraph.line_spacing = Pt(size * LINE_SPACING)
    if text.rtl:
        paragraph.alignment = PP_ALIGN.RIGHT
        paragraph._p.get_or_add_pPr().set("rtl", "1")
    for span in text.spans or [Span()]:
        for number, line in enumerate(span.text.split("\n")):
            if number:
                paragraph.add_line_break()
            run = paragraph.add_run()
            run.text, run.font.size = line, Pt(size)
            run.font.bold, run.font.italic = span.bold or None, span.italic or italic or None
            if span.code:
                run.font.name = "Courier New"
            if span.struck:
                run.font._element.set("strike", "sngStrike")
            if span.link:
                run.hyperlink.address = span.link


def _indent(paragraph: Any, indent: float, marker: str) -> None:
    """python-pptx has no interface for bullets, so this writes their XML."""
    properties = paragraph._p.get_or_add_pPr()
    properties.set("marL", str(Pt(indent)))
    if not marker:
        return
    properties.set("indent", str(-Pt(INDENT)))
    if marker[0].isdigit():
        # A viewer would restart automatic numbers wherever a list is broken, so they are text.
        number = paragraph.add_run()
        number.text, number.font.size = f"{marker}\t", paragraph.font.size
        properties.addnext(number._r)
    else:
        bullet = properties.makeelement(qn("a:buChar"), {"char": marker})
        properties.find(qn("a:defRPr")).addprevious(bullet)


def _column_widths(table: Table, size: float) -> list[float]:
    """Each column gets room for its longest word, and shares the rest by its longest text."""
    letter = size * LETTER_WIDTH
    columns = [[str(cell) for cell in column] for column in zip(*table.rows, strict=True)]
    words = [max(map(cell_len, " ".join(column).split()), default=1) for column in columns]
    least = [min((word + 1) * letter + 2 * PADDING, WIDTH / len(words)) for word in words]
    wants = [min(max(map(cell_len, column)), 80) + 1 for column in columns]
    spare = (WIDTH - sum(least)) / sum(wants)
    return [width + spare * want for width, want in zip(least, wants, strict=True)]


def _row_pieces(
    row: Sequence[Text], widths: Sequence[float], size: float
) -> Iterator[tuple[Sequence[Text], float]]:
    """A row and its height, or several if it would take more than half a slide."""
    columns = [
        _pieces(cell, (width - 2 * PADDING) / (size * LETTER_WIDTH), size, (BOTTOM - TOP) / 2 - GAP)
        for cell, width in zip(row, widths, strict=True)
    ]
    for cells in zip_longest(*columns, fillvalue=(plain(""), 0.0)):
        yield [text for text, _ in cells], max(height for _, height in cells) + GAP


def _pieces(text: Text, letters: float, size: float, room: float) -> Iterator[tuple[Text, float]]:
    """Cut text, at `letters` to a line, into pieces no taller than `room`, with their heights."""
    whole, starts = str(text), [0]
    for line in RichText(whole).wrap(_WRAPPER, max(int(letters), 2), overflow="fold"):
        visible = line.plain.rstrip()
        end = max(whole.find(visible, starts[-1]), starts[-1]) + len(visible)
        starts.append(end + (whole[end : end + 1] in (" ", "\n")))
    starts[-1] = len(whole)
    line_height, lines = size * LINE_SPACING, len(starts) - 1
    at_once = int(room / line_height)
    for first in range(0, lines, at_once):
        last = min(first + at_once, lines)
        yield _slice(text, starts[first], starts[last]), (last - first) * line_height


def _slice(text: Text, start: int, end: int) -> Text:
    spans, offset = [], 0
    for span in text.spans:
        if part := span.text[max(start - offset, 0) : max(end - offset, 0)]:
            spans.append(replace(span, text=part))
        offset += len(span.text)
    if spans:
        spans[-1] = replace(spans[-1], text=spans[-1].text.removesuffix("\n"))
    return replace(text, spans=spans)
