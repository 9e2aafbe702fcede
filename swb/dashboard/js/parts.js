// The small pieces that views share.

import { h } from "./dom.js";
import { relative } from "./format.js";
import { icon } from "./icons.js";
import { link } from "./router.js";
import { redraw } from "./screen.js";

export function page(title, controls, ...content) {
  return h(".page", { key: title }, heading(title, controls), content);
}

export function heading(title, ...controls) {
  return h("header.heading", h("h1", title), h(".controls", controls));
}

export function card(title, aside, ...content) {
  return h(
    "section.card",
    { key: title, "aria-label": title },
    h("header", h("h2", title), aside),
    content,
  );
}

/** Draw a live answer once it is here, or else its error. */
export function loaded({ data, error }, draw) {
  if (data) return draw(data);
  return error ? problem(error.message) : h(".loading", { role: "status" }, "Loading…");
}

export function problem(message) {
  return (
    message && h("p.problem", { role: "alert" }, icon("warning"), h("span", withCode(message)))
  );
}

export function empty(iconName, title, advice, ...actions) {
  return h(".empty", icon(iconName), h("h3", title), h("p", withCode(advice)), actions);
}

/** swb's own messages put commands between backticks. */
export function withCode(message) {
  return message.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

/** The tones are good, busy, warn and bad. With none, it is grey. */
export function badge(text, tone, title) {
  return h("span.badge", { class: tone, title }, text);
}

export function dot(tone) {
  return h("span.dot", { class: tone });
}

export function time(at) {
  return at && h("time", { datetime: at, title: new Date(at).toLocaleString() }, relative(at));
}

/** A session's name@host. */
export function who(label) {
  const [name, host] = label.split("@");
  return h("span.who", name, host && h("span.at", `@${host}`));
}

export function whoLink(label) {
  return h("a.quiet", { href: link("mail", { session: label }) }, who(label));
}

export function avatar(label) {
  if (label.startsWith("swb@")) return h("span.emblem", icon("alarm"));
  const hash = [...label].reduce((sum, letter) => (sum * 131 + letter.codePointAt(0)) % 9973, 0);
  // Clear of the reds, which mean failure.
  const vars = { hue: 60 + (hash % 280) };
  return h("span.avatar", { vars, "aria-hidden": "true" }, label.slice(0, 2));
}

export function iconButton(name, label, props) {
  const named = { "aria-label": label, title: label, ...props };
  return h(props.href ? "a.button.plain" : "button.button.plain", named, icon(name));
}

/** Links of which one is current: [[text, href, isCurrent], ...]. */
export function tabs(label, choices) {
  const tab = ([text, href, isCurrent]) =>
    h("a", { href, "aria-current": isCurrent && "true" }, text);
  return h("nav.tabs", { "aria-label": label }, choices.map(tab));
}

export function table(columns, rows) {
  const head = h(
    "tr",
    columns.map((column) => h("th", { scope: "col" }, column)),
  );
  return h("table.table", h("thead", head), h("tbody", rows));
}

/** Keeps what is typed in the address, which `hrefFor` makes from it. */
export function filterBox(label, value, hrefFor, props) {
  function oninput({ target }) {
    history.replaceState(null, "", hrefFor(target.value));
    redraw();
  }
  const box = { type: "search", "aria-label": label, placeholder: label, autocomplete: "off" };
  return h("label.filter", icon("search"), h("input", { ...box, value, oninput, ...props }));
}

/** For `drawn`. */
export function focusWhenNew(element, isNew) {
  if (isNew) element.focus();
}

/** A list beside the item that is open. A phone shows one or the other. */
export function split(isOpen, index, pane) {
  return h(".split", { class: isOpen && "open" }, h(".index", index), h(".pane", pane));
}

/** The top of a pane. */
export function bar(backHref, title, detail, ...controls) {
  const back = iconButton("back", "Back to the list", { href: backHref, class: "back" });
  return h("header.bar", back, h(".stack", h("h2", title), h("span", detail)), controls);
}

/** An entry in a list. Each line is a text, and what stands at its right. */
export function item(href, isCurrent, picture, ...lines) {
  const props = { key: href, href, "aria-current": isCurrent && "true", "data-item": true };
  const line = ([text, ...aside]) => h(".line", h("span", text), aside);
  return h("a.item", props, picture, h(".stack", lines.map(line)));
}
