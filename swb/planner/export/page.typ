// Draws the blocks of blocks.py. A letter that these fonts lack comes from any installed font.
#let report = json(bytes(sys.inputs.report))
#let words(it) = it.spans.map(span => span.text).join(default: "")
#let direction(it) = if it.rtl { rtl } else { ltr }

#set document(title: words(report.title))
#set page(paper: "a4", margin: 2.2cm, numbering: "1")
#set text(size: 10.5pt, font: (
  "Noto Sans", "Helvetica Neue", "Libertinus Serif",
  "Noto Sans CJK SC", "PingFang SC", "Noto Sans Arabic", "Noto Sans Hebrew",
))
#show heading: set block(above: 1.4em, below: 0.8em)
#show link: set text(fill: rgb("#1f4e79"))
// A hash or an address may be wider than its column, and has nowhere to break.
#show regex("[!-~]{32,}"): it => it.text.clusters().map(box).join()

#let styled(span) = {
  let body = if span.code { raw(span.text) } else { span.text.split("\n").map(text).join(linebreak()) }
  if span.bold { body = strong(body) }
  if span.italic { body = emph(body) }
  if span.struck { body = strike(body) }
  if span.link != none { body = link(span.link, underline(body)) }
  body
}

#let inline(it) = it.spans.map(styled).join(default: [])

#let paragraph(it) = {
  set text(dir: direction(it.text))
  if it.style == "heading" {
    heading(level: it.level, inline(it.text))
  } else {
    let body = if it.style == "code" {
      block(width: 100%, fill: luma(244), inset: 8pt, raw(words(it.text), block: true))
    } else if it.style == "quote" {
      block(width: 100%, fill: luma(248), inset: 8pt, text(luma(70), inline(it.text)))
    } else {
      par(inline(it.text))
    }
    if it.level == 0 { body } else {
      block(spacing: 0.8em, grid(
        columns: (1.8em * it.level, 1fr),
        column-gutter: 0.5em,
        align(end, it.marker),
        body,
      ))
    }
  }
}

#let tabulated(it) = {
  let aligns = it.aligns.map(name => (left: left, center: center, right: right, start: start).at(name))
  let cell(content) = text(dir: direction(content), inline(content))
  // More than six columns fit only in smaller type.
  set text(dir: direction(it.rows.first().first()), size: calc.clamp(57 / aligns.len(), 5, 9.5) * 1pt)
  block(width: 100%, table(
    columns: aligns.len(),
    align: aligns,
    inset: 0.6em,
    stroke: 0.5pt + luma(200),
    fill: (_, row) => if row == 0 { luma(238) },
    table.header(..it.rows.first().map(content => strong(cell(content)))),
    ..it.rows.slice(1).flatten().map(cell),
  ))
}

#block(width: 100%, below: 1.6em, {
  set text(dir: direction(report.title), size: 20pt, weight: "bold")
  par(inline(report.title))
})
#for it in report.blocks { if it.type == "Table" { tabulated(it) } else { paragraph(it) } }

#v(1em)
#line(length: 100%, stroke: 0.5pt + luma(200))
#set text(size: 8.5pt, fill: luma(90))
#report.notes.map(text).join(linebreak())
