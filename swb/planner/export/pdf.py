"""A PDF, set by Typst. The answer reaches `page.typ` as data, so none of it is read as markup."""

import logging
from collections.abc import Sequence
from pathlib import Path

import typst
from msgspec import json

from swb.planner.export.blocks import Block, Text

log = logging.getLogger(__name__)


def render(title: Text, blocks: Sequence[Block], notes: Sequence[str]) -> bytes:
    report = json.encode({"title": title, "blocks": blocks, "notes": notes}).decode()
    template = str(Path(__file__).with_name("page.typ"))
    try:
        # PDF/A refuses a letter that no font has, where plain PDF would silently draw a box.
        return typst.compile(template, sys_inputs={"report": report}, pdf_standards="a-2b")
    except typst.TypstError as error:
        problem = error.message.removeprefix("PDF/A-2b error: ").partition(", PDF/A")[0]
        log.warning("The PDF shows boxes: %s. Install the Noto font that has it.", problem)
        return typst.compile(template, sys_inputs={"report": report})
