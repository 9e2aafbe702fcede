// Rooms and threads, beside the one that is open.

import { composer } from "../composer.js";
import { h } from "../dom.js";
import { icon } from "../icons.js";
import { live } from "../live.js";
import { avatar, bar, dot, empty, heading, item, loaded, split, time, who } from "../parts.js";
import { go, link } from "../router.js";
import { redraw } from "../screen.js";
import { delivery, transcript } from "./conversation.js";
import { roomList, roomPane } from "./rooms.js";
import { labelOf, roster } from "./sessions.js";

// Whom the operator chose to answer, by thread.
const chosen = new Map();

export function mailView({ thread, room, write, to, session, before, up_to, around }) {
  const [list, page] = [
    { session, before },
    { up_to, around },
  ];
  const newMessage = (style) =>
    h(
      "a.button",
      { class: style, href: link("mail", { ...list, write: "new", to: session }) },
      icon("plus"),
      "New message",
    );
  const advice = "Reading here never marks a session's mail as shown.";
  let pane = empty("mail", "Pick a conversation", advice, newMessage());
  if (write) pane = newThreadPane(to, list);
  if (room) pane = roomPane(room, page);
  if (thread) pane = threadPane(thread, list, page);
  const index = [
    heading("Mail", newMessage("primary")),
    h(".list", !session && roomList(room), threadList(list, thread)),
  ];
  return split(thread || room || write, index, pane);
}

function threadList(list, current) {
  const { session, before } = list;
  function rows({ threads, older }) {
    const back = h("a", { href: link("mail", { session, before: older }) }, "Look further back");
    return [
      threads.map((thread) => threadRow(thread, list, current)),
      !threads.length && h("p.advice", older ? "None lately." : "No mail yet."),
      older && h("p.advice", back),
    ];
  }
  return [
    session && h("a.chip", { href: link("mail") }, `To or from ${session}`, icon("close")),
    h("h2", "Threads", before && h("a", { href: link("mail", { session }) }, "Newest")),
    loaded(live("overview_threads", { session, before: before && Number(before) }), rows),
  ];
}

export function threadRow(thread, list = {}, current = null) {
  const { thread_id, sender, recipient, ticket } = thread;
  return item(
    link("mail", { ...list, thread: thread_id }),
    thread_id === current,
    avatar(sender),
    [[who(sender), h("span.muted", ` → ${recipient}`)], time(thread.at)],
    [
      ticket === "none" ? thread.preview : `${ticket} · ${thread.preview}`,
      thread.for_you ? [dot("busy"), "for you"] : delivery(thread.state),
    ],
  );
}

function threadPane(thread_id, list, page) {
  const operator = live("overview").data?.operator;
  const names = runningSessions();
  return loaded(live("overview_thread", { thread_id, ...page }), (conversation) => {
    const { entries } = conversation;
    // The latest sender first, as the likeliest to be answered.
    const parties = new Map(
      entries.toReversed().flatMap(({ envelope, sender, recipient }) => [
        [envelope.from, sender],
        [envelope.to, recipient],
      ]),
    );
    const title = [...new Set(parties.values())].sort().join(", ");
    const others = [...parties].filter(([id]) => id !== operator && !/^(swb|room):/.test(id));
    const ticket = entries.findLast(({ envelope }) => envelope.ticket !== "none")?.envelope.ticket;
    return [
      bar(link("mail", list), title, ticket ?? "Thread"),
      transcript(conversation, { ...list, ...page, thread: thread_id }),
      others.length > 0 && replyBox(thread_id, entries, new Map(others), { ticket, names, list }),
    ];
  });
}

function replyBox(thread_id, entries, others, { ticket, names, list }) {
  // Chosen once, so that a message arriving while you type can't change who gets your answer.
  if (!others.has(chosen.get(thread_id))) chosen.set(thread_id, others.keys().next().value);
  const to = chosen.get(thread_id);
  const answered = entries.findLast(({ for_you, envelope }) => for_you && envelope.from === to);
  function onchange({ target }) {
    chosen.set(thread_id, target.value);
    redraw();
  }
  const options = [...others].map(([value, label]) => h("option", { key: value, value }, label));
  return composer({
    id: thread_id,
    fields: { to, thread_id, ticket, in_reply_to: answered?.envelope.msg_id },
    names,
    placeholder: `Write to ${others.get(to)}`,
    addressee: others.size > 1 && h("select", { value: to, onchange }, options),
    onSent: () => go("mail", { ...list, thread: thread_id }),
  });
}

function newThreadPane(to = "", list) {
  const names = runningSessions();
  function oninput({ target }) {
    history.replaceState(null, "", link("mail", { ...list, write: "new", to: target.value }));
    redraw();
  }
  const drawn = (box, isNew) => isNew && (to ? box.form.elements.body : box).focus();
  const box = {
    value: to,
    list: "names",
    placeholder: "name@host",
    autocomplete: "off",
    oninput,
    drawn,
  };
  const advice = "It goes out as this host's operator, and wakes the session if it can be woken.";
  return [
    bar(link("mail", list), "New message"),
    empty("send", "Write to any session in the mesh", advice),
    composer({
      id: "new",
      fields: { to: to.trim() },
      names,
      placeholder: "Your message",
      addressee: [
        h("input", box),
        h(
          "datalist",
          { id: "names" },
          names.map((value) => h("option", { value })),
        ),
      ],
      onSent: ({ thread_id, room }) => go("mail", room ? { room } : { thread: thread_id }),
    }),
  ];
}

function runningSessions() {
  return roster().data?.peers.map(labelOf) ?? [];
}
