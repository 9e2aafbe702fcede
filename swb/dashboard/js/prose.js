// Shows what an agent wrote. Markdown is tinted as in an editor, and never interpreted: every
// character stays, and nothing becomes a link or an image. What you read is what the agents read.

import { h } from "./dom.js";

// Each pattern is bounded, so no text can make matching slow.
const INLINE =
  /(`[^`\n]{1,300}`|\*\*[^*\n]{1,300}\*\*|(?<![\w@])@[\w.-]{0,63}\w(?:@[\w.-]{0,63}\w)?)/;
const TINT_UP_TO_CHARS = 50_000;
const MOST_REMEMBERED = 300;

// The page is drawn again each second, and an unchanged description costs nothing to patch.
const tinted = new Map();

export function prose(text) {
  if (text.length > TINT_UP_TO_CHARS) return h(".prose", { dir: "auto" }, text);
  if (tinted.size > MOST_REMEMBERED) tinted.clear();
  if (!tinted.has(text)) tinted.set(text, h(".prose", { dir: "auto" }, blocks(text).map(tint)));
  return tinted.get(text);
}

function blocks(text) {
  const found = [];
  let isFenced = false;
  for (const line of text.split(/(?<=\n)/)) {
    const isFence = /^ {0,3}```/.test(line);
    const kind = isFenced || isFence ? "code" : kindOf(line);
    if (isFence) isFenced = !isFenced;
    if (found.at(-1)?.kind === kind) found.at(-1).text += line;
    else found.push({ kind, text: line });
  }
  return found;
}

function kindOf(line) {
  if (/^#{1,6} /.test(line)) return "title";
  return line.startsWith("|") ? "table" : "plain";
}

function tint({ kind, text }) {
  if (kind === "code" || kind === "table") return h("pre", { tabindex: 0 }, text);
  const parts = text.split(INLINE).map((part, index) => (index % 2 ? marked(part) : part));
  return h("div", { class: kind }, parts);
}

function marked(text) {
  if (text.startsWith("@")) return h("span.mention", text);
  const [tag, mark] = text.startsWith("`") ? ["code", "`"] : ["strong", "**"];
  return h(tag, h("span.mark", mark), text.slice(mark.length, -mark.length), h("span.mark", mark));
}
