// What needs a person.

import { actionButton } from "../actions.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import { icon } from "../icons.js";
import { live } from "../live.js";
import { card, iconButton } from "../parts.js";
import { link } from "../router.js";
import { redraw } from "../screen.js";

const SHOWN_AT_FIRST = 6;
const MOST_DISMISSED = 200;
// The most urgent first.
const KINDS = {
  data: { icon: "warning", tone: "bad", href: (host) => link("sessions", { host }) },
  task: { icon: "failed", tone: "bad", href: (task) => link("tasks", { task }) },
  untaken: { icon: "clock", tone: "warn", href: (task) => link("tasks", { task }) },
  claim: { icon: "claims", tone: "warn", href: (subject) => link("claims", { subject }) },
  wakes: { icon: "alarm", tone: "warn", href: (session) => link("mail", { session }) },
  stranded: { icon: "mail", tone: "warn", href: (thread) => link("mail", { thread }) },
  host: { icon: "host", tone: "warn", href: (host) => link("sessions", { host }) },
  yours: { icon: "mail", tone: "busy", href: (thread) => link("mail", { thread }) },
  mention: { icon: "room", tone: "busy", href: (room) => link("mail", { room }) },
};

/** Undefined until the first answer. */
export function concerns() {
  const [here, elsewhere] = [live("overview").data, live("overview_mesh").data];
  const order = Object.keys(KINDS);
  const hidden = dismissed();
  return here?.concerns
    .concat(elsewhere?.concerns ?? [])
    .filter((concern) => !hidden.includes(wording(concern)))
    .sort((a, b) => order.indexOf(a.kind) - order.indexOf(b.kind));
}

// A concern is dismissed in this browser, and only as it is worded. Any news brings it back.
function wording({ subject, title, detail }) {
  return `${subject} ${title} ${detail}`;
}

function dismissed() {
  return JSON.parse(localStorage.getItem("dismissed") ?? "[]");
}

function dismiss(concern) {
  const kept = [...dismissed(), wording(concern)].slice(-MOST_DISMISSED);
  localStorage.setItem("dismissed", JSON.stringify(kept));
  redraw();
}

export function concernsCard(showsAll) {
  const all = concerns();
  if (!all?.length) {
    const isKnown = all && live("overview_mesh").data;
    return h(".calm", isKnown && [icon("done"), "Nothing needs you."]);
  }
  const shown = showsAll ? all : all.slice(0, SHOWN_AT_FIRST);
  const more = h("a", { href: link("overview", { all: "yes" }) }, `Show all ${all.length}`);
  const aside = shown.length < all.length ? more : h("span.muted", counted(all.length, "item"));
  return card("Needs you", aside, h("ul.rows.concerns", shown.map(row)));
}

function row(concern) {
  const { kind, title, detail, subject } = concern;
  const look = KINDS[kind];
  return h(
    "li",
    { key: wording(concern) },
    h("span.emblem", { class: look.tone }, icon(look.icon)),
    h(
      "a.cover",
      { href: look.href(subject), "data-item": true },
      h("strong", title),
      h("span", { class: kind === "data" ? "whole" : "" }, detail),
    ),
    kind === "task" && actionButton("Retry", "task_retry", { task_id: subject }),
    // It stays until its command is run, as `swb doctor` reports it too.
    kind !== "data" && iconButton("close", `Dismiss: ${title}`, { onclick: () => dismiss(concern) }),
  );
}
