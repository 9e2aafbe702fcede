// Search over mail, rooms, documents and tasks.

import { h } from "../dom.js";
import { icon } from "../icons.js";
import { live } from "../live.js";
import { empty, filterBox, focusWhenNew, loaded, page, tabs, time } from "../parts.js";
import { link } from "../router.js";

const KINDS = {
  mail: {
    name: "Mail",
    icon: "mail",
    href: (hit) => link("mail", { thread: hit.thread_id, around: hit.id }),
  },
  room: {
    name: "Rooms",
    icon: "room",
    href: (hit) => link("mail", { room: hit.title, around: hit.id }),
  },
  doc: { name: "Documents", icon: "documents", href: (hit) => link("documents", { doc: hit.id }) },
  task: { name: "Tasks", icon: "tasks", href: (hit) => link("tasks", { task: hit.id }) },
};

// Shown while the next keystroke's answer is on its way, so that the list doesn't blink.
let previous = {};

export function searchView({ q = "", kind, cursor }) {
  const choices = [[undefined, { name: "All" }], ...Object.entries(KINDS)];
  const tab = ([each, { name }]) => [name, link("search", { q, kind: each }), each === kind];
  const hrefFor = (text) => link("search", { q: text, kind });
  const box = filterBox("Search everything", q, hrefFor, { id: "query", drawn: focusWhenNew });

  function hits({ hits, next_cursor, warning }) {
    if (!hits.length)
      return empty("search", "Nothing matches", warning ?? "Try fewer words, or other ones.");
    const more = h("a", { href: link("search", { q, kind, cursor: next_cursor }) }, "More results");
    return [
      h("ul.rows.hits", hits.map(row)),
      warning && h("p.advice", warning),
      next_cursor && h("p.advice", more),
    ];
  }

  const answer = q.trim() ? live("search", { query: q, kind, cursor }) : null;
  if (!answer || answer.data || answer.error) previous = answer ?? {};
  const advice =
    "Mail, rooms, documents and tasks, from every host. Press `/` anywhere to get here.";
  const results = answer
    ? loaded(previous, hits)
    : empty("search", "Search the whole mesh", advice);
  return page("Search", tabs("Kinds", choices.map(tab)), h(".seek", box), h(".card", results));
}

function row(hit) {
  const kind = KINDS[hit.kind];
  return h(
    "li",
    { key: `${hit.kind} ${hit.id}` },
    h("span.emblem", { title: kind.name }, icon(kind.icon)),
    h(
      "a.cover",
      { href: kind.href(hit), "data-item": true },
      h("div", h("strong", hit.title), h("span.muted", ` · ${hit.sender}`)),
      h("span", highlighted(hit)),
    ),
    h("span.muted", time(hit.at)),
  );
}

function highlighted({ snippet, matches = [] }) {
  // The offsets count code points, which string indexes don't.
  const letters = [...snippet];
  const cuts = [0, ...matches.flat(), letters.length];
  return cuts.slice(1).map((end, index) => {
    const text = letters.slice(cuts[index], end).join("");
    return index % 2 ? h("mark", text) : text;
  });
}
