"""Markdown as a flat list of paragraphs and tables, which pages and slides are both drawn from."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode
from msgspec import Struct
from msgspec.structs import replace

from swb.planner import report
from swb.planner.shapes import Result
from swb.protocol.text import one_line, without_controls

_LINE_BREAK = re.compile(r"<br\s*/?>", re.IGNORECASE)
_FOLLOWABLE = ("https://", "http://", "mailto:")
_EMPHASIS = {"strong": "bold", "em": "italic", "s": "struck"}


class Span(Struct, frozen=True):
    text: str = ""
    bold: bool = False
    italic: bool = False
    struck: bool = False
    code: bool = False
    link: str | None = None


class Text(Struct, frozen=True):
    spans: Sequence[Span]
    rtl: bool = False

    def __str__(self) -> str:
        return "".join(span.text for span in self.spans)


class Paragraph(Struct, frozen=True, tag=True):
    text: Text
    style: Literal["body", "heading", "quote", "code"] = "body"
    level: int = 0
    """A heading's rank, or how many lists anything else is inside."""
    marker: str = ""
    """The bullet or number, on the first paragraph of a list item."""


class Table(Struct, frozen=True, tag=True):
    rows: Sequence[Sequence[Text]]
    """The first is the header."""
    aligns: Sequence[str]
    """For each column: left, center, right or start."""


Block = Paragraph | Table


def tokens(markdown: str) -> list[Token]:
    """Any HTML in it is kept as plain text."""
    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    return parser.parse(without_controls(markdown))


def parse(markdown: str) -> list[Block]:
    """An image becomes a link, so nothing is ever fetched."""
    return list(_blocks(SyntaxTreeNode(tokens(markdown))))


def titled(result: Result) -> tuple[Text, list[Block]]:
    """The title, which is the answer's own or else the goal, and the blocks under it."""
    title, body = plain(one_line(result.goal, 120)), parse(result.answer)
    match body:
        case [Paragraph(style="heading", level=1, text=title), *body]:
            pass
    warnings = [Text([Span(line, bold=True)]) for line in report.warnings(result)]
    return title, [*(Paragraph(warning, "quote") for warning in warnings), *body]


def plain(text: str) -> Text:
    return Text([Span(text)], _is_rtl(text))


def _blocks(parent: SyntaxTreeNode, depth: int = 0, *, quoted: bool = False) -> Iterator[Block]:
    for node in parent.children:
        match node.type:
            case "heading":
                yield Paragraph(_text(node), "heading", int(node.tag[1]))
            case "paragraph":
                yield Paragraph(_text(node), "quote" if quoted else "body", depth)
            case "fence" | "code_block":
                code = Span(node.content.rstrip("\n").expandtabs(4), code=True)
                yield Paragraph(Text([code]), "code", depth)
            case "blockquote":
                yield from _blocks(node, depth, quoted=True)
            case "bullet_list" | "ordered_list":
                for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
                    marker = f"{number}." if node.type == "ordered_list" else "•"
                    yield from _item(list(_blocks(item, depth + 1)), depth + 1, marker)
            case "table":
                rows = [row.children for part in node.children for row in part.children]
                styles = [str(cell.attrs.get("style", "start")) for cell in rows[0]]
                aligns = [style.removeprefix("text-align:") for style in styles]
                yield Table([[_text(cell) for cell in row] for row in rows], aligns)


def _item(blocks: list[Block], depth: int, marker: str) -> list[Block]:
    match blocks:
        case [Paragraph(style="body", marker="") as first, *rest]:
            return [replace(first, marker=marker), *rest]
    return [Paragraph(plain(""), level=depth, marker=marker), *blocks]


def _text(node: SyntaxTreeNode) -> Text:
    spans = list(_spans(node, Span()))
    return Text(spans, _is_rtl("".join(span.text for span in spans)))


def _spans(parent: SyntaxTreeNode, style: Span) -> Iterator[Span]:
    for node in parent.children:
        match node.type:
            case "text" | "text_special" if node.content:
                # A table cell has no other way to break a line.
                yield replace(style, text=_LINE_BREAK.sub("\n", node.content))
            case "code_inline":
                yield replace(style, text=node.content, code=True)
            case "softbreak":
                yield replace(style, text=" ")
            case "hardbreak":
                yield replace(style, text="\n")
            case "link" | "image":
                url = str(node.attrs.get("href") or node.attrs.get("src", ""))
                link = url if url.lower().startswith(_FOLLOWABLE) else None
                yield from _spans(node, replace(style, link=link))
            case "strong" | "em" | "s":
                yield from _spans(node, replace(style, **{_EMPHASIS[node.type]: True}))
            case _:
                yield from _spans(node, style)


def _is_rtl(text: str) -> bool:
    """By the first letter that has a direction, as in Unicode's own rule for paragraphs."""
    strong = (kind for kind in map(unicodedata.bidirectional, text) if kind in ("L", "R", "AL"))
    return next(strong, "L") != "L"
