"""The files are read back by other programs: pdftotext, and python-pptx's own reader."""

import shutil
import subprocess

import pytest
from msgspec.structs import replace

from swb.planner import export
from swb.planner.shapes import Result, Spend
from swb.protocol.errors import InvalidArgument

MARKUP = '#read("/etc/hostname") $x$ <b>@tag</b>'
ANSWER = f"""# Greetings

{MARKUP} ![a picture](http://127.0.0.1:9/a.png) [local](file:///etc/hostname)\x1b

| Language | Hello | Millions |
|---|---|--:|
| 中文 | 你好世界 | 1,100 |
| Русский | Привет | 250 |

مرحبا بالعالم

3. third
   - inside
-

```
```
"""
RESULT = Result(
    run_id="01RUN",
    goal="Say hello",
    answer=ANSWER,
    partial=True,
    stopped_because="Out of <money>.",
    mode="plan",
    mode_reason="as asked",
    simulated=False,
    seconds=2,
    cost_usd=0.25,
    unreported_usd=0,
    tokens=15,
    spend=[Spend("worker", "vendor:model", 2, 10, 5, 0.25)],
    steps=[],
    notes=[],
)
NOTED = ["PARTIAL: Out of <money>.", "worker: vendor:model, 2 calls, $0.25"]
WORDS = [f"word{number}" for number in range(1500)]
LONG = f"{' '.join(WORDS[:700])}\n\n| n | text |\n|-|-|\n| big | {' '.join(WORDS[700:1400])} |\n"
LONG += "".join(f"| row | {word} |\n" for word in WORDS[1400:])


def pdf_text(path, answer=ANSWER):
    pytest.importorskip("typst", reason="needs the export extra")
    if not shutil.which("pdftotext"):
        pytest.skip("needs pdftotext, from poppler")
    export.write(replace(RESULT, answer=answer), path)
    return subprocess.check_output(["pdftotext", "-layout", path, "-"], text=True)


def slide_shapes(path, answer=ANSWER):
    pptx = pytest.importorskip("pptx", reason="needs the export extra")
    export.write(replace(RESULT, answer=answer), path)
    deck = pptx.Presentation(path)
    shapes = [shape for slide in deck.slides for shape in slide.shapes]
    assert all(shape.top + shape.height <= deck.slide_height for shape in shapes)
    tables = [
        [[cell.text for cell in row.cells] for row in shape.table.rows]
        for shape in shapes
        if shape.has_table
    ]
    return "\n".join(shape.text for shape in shapes if shape.has_text_frame), tables


def test_markdown(tmp_path):
    export.write(RESULT, tmp_path / "a.MD")
    text = (tmp_path / "a.MD").read_bytes().decode()
    assert text.startswith(f"> **PARTIAL: Out of \\<money\\>.**\n\n{ANSWER}")
    assert NOTED[1] in text


def test_pdf(tmp_path, caplog):
    text = pdf_text(tmp_path / "a.pdf")
    assert ["中文", "你好世界", "1,100"] in [line.split() for line in text.splitlines()]
    assert all(part in text for part in (MARKUP, "Привет", "a picture", "3. third", *NOTED))
    assert not caplog.text, "a font is missing"


def test_a_long_pdf_loses_nothing_and_a_missing_font_is_reported(tmp_path, caplog):
    text = pdf_text(tmp_path / "a.pdf", f"{LONG}\n\U00013460")
    assert [word for word in text.split() if word.startswith("word")] == WORDS
    assert "The PDF shows boxes" in caplog.text


def test_slides(tmp_path):
    text, (table,) = slide_shapes(tmp_path / "a.pptx")
    assert table[1:] == [["中文", "你好世界", "1,100"], ["Русский", "Привет", "250"]]
    assert all(part in text for part in ("Greetings", MARKUP, "مرحبا بالعالم", "3.\tthird", *NOTED))


def test_long_text_and_tables_go_on_to_more_slides(tmp_path):
    text, tables = slide_shapes(tmp_path / "a.pptx", LONG)
    assert all(table[0] == ["n", "text"] for table in tables)
    text += " " + " ".join(row[1] for table in tables for row in table)
    assert [word for word in text.split() if word.startswith("word")] == WORDS


@pytest.mark.parametrize(("name", "words"), [("a.docx", "Use .md"), ("no/a.md", "Can't write")])
def test_a_file_that_cannot_be_written_is_refused_beforehand(tmp_path, name, words):
    with pytest.raises(InvalidArgument, match=words):
        export.check(tmp_path / name)
