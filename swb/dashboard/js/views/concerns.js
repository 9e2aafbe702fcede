// What needs a person.

import { actionButton } from "../actions.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import { icon } from "../icons.js";
import { live } from "../live.js";
import { card } from "../parts.js";
import { link } from "../router.js";

const SHOWN_AT_FIRST = 6;
// The most urgent first.
const KINDS = {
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
  return here?.concerns
    .concat(elsewhere?.concerns ?? [])
    .sort((a, b) => order.indexOf(a.kind) - order.indexOf(b.kind));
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
  return card("Needs you", aside, h("ul.rows.concerns", shown.map(concern)));
}

function concern({ kind, title, detail, subject }) {
  const look = KINDS[kind];
  return h(
    "li",
    { key: `${kind} ${subject} ${title}` },
    h("span.emblem", { class: look.tone }, icon(look.icon)),
    h("a.cover", { href: look.href(subject), "data-item": true }, h("strong", title), h("span", detail)),
    kind === "task" && actionButton("Retry", "task_retry", { task_id: subject }),
  );
}
