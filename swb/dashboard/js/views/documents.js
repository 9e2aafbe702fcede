// Pinned documents, with their versions.

import { h } from "../dom.js";
import { bytes, relative } from "../format.js";
import { live } from "../live.js";
import { badge, bar, empty, heading, item, loaded, page, split, time, withCode } from "../parts.js";
import { prose } from "../prose.js";
import { go, link } from "../router.js";

export function documentsView({ doc, version }) {
  const listing = live("docs", { all: true });
  if (!doc && !listing.data?.docs.length) {
    const advice = "Pin a plan or a spec that every session can read: `swb doc put plan PLAN.md`.";
    const none = () => empty("documents", "No documents yet", advice);
    return page("Documents", null, h(".card", loaded(listing, none)));
  }
  const row = (each) =>
    item(
      link("documents", { doc: each.doc }),
      each.doc === doc,
      null,
      [h("strong", each.doc), time(each.at)],
      [`${each.author} · ${bytes(each.size)}`, each.conflict && badge("conflict", "warn")],
    );
  return split(
    doc,
    [
      heading("Documents"),
      h(
        ".list",
        loaded(listing, ({ docs }) => docs.map(row)),
      ),
    ],
    doc
      ? pane(doc, version)
      : empty("documents", "Pick a document", "Older versions are kept too."),
  );
}

function pane(name, version) {
  const history = live("doc_history", { name }).data;
  return loaded(live("doc_get", { name, version }), (shown) => [
    bar(
      link("documents"),
      shown.doc,
      byline(shown),
      history && versionPicker(history, name, version),
    ),
    h(
      ".sheet",
      { key: `${name} ${version}`, tabindex: 0 },
      shown.warning && h("p.note", h("span", withCode(shown.warning))),
      text(shown),
      shown.conflicts?.map((other) =>
        h("section", h("h3", `Also current: ${byline(other)}`), text(other)),
      ),
    ),
  ]);
}

function versionPicker({ versions }, doc, value = "") {
  const onchange = ({ target }) => go("documents", { doc, version: target.value });
  const options = versions.map(({ version }) =>
    h("option", { key: version, value: version }, version),
  );
  const picker = { "aria-label": "Version", value, onchange };
  return versions.length > 1 && h("select", picker, h("option", { value: "" }, "Latest"), options);
}

function byline({ version, author, at }) {
  return `Version ${version} by ${author}, ${relative(at)}`;
}

function text(version) {
  return version.size === null
    ? h("p.muted", "This version is a deletion.")
    : prose(version.text ?? "");
}
