// The box in which you write, with @mentions. A draft stays until it has been sent.

import { ME } from "./actions.js";
import { call } from "./api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { avatar, problem, who } from "./parts.js";
import { redraw } from "./screen.js";

const MOST_SUGGESTIONS = 6;
const BASE32 = "0123456789ABCDEFGHJKMNPQRSTVWXYZ";
const drafts = new Map();

/**
 * `id` names the conversation, `fields` are for `send`, and `names` can be mentioned.
 * `addressee` is a control for choosing whom to write to. `prepare` runs before sending, and
 * `onSent` gets the answer.
 */
export function composer({ id, fields, names, placeholder, addressee, prepare, onSent }) {
  if (!drafts.has(id)) drafts.set(id, { text: "", caret: 0, choice: 0 });
  const draft = drafts.get(id);
  const typed = draft.text
    .slice(0, draft.caret)
    .match(/(?<![\w@])@([\w.@-]*)$/)?.[1]
    .toLowerCase();
  const matching =
    typed === undefined ? [] : names.filter((name) => name.toLowerCase().startsWith(typed));
  const suggestions = matching.slice(0, MOST_SUGGESTIONS);

  function change(changes) {
    Object.assign(draft, changes);
    redraw();
  }

  function mention(name, box) {
    box.setRangeText(`${name} `, draft.caret - typed.length, draft.caret, "end");
    change({ text: box.value, caret: 0 });
  }

  async function send(event) {
    event.preventDefault();
    const body = draft.text;
    if (draft.isSending || !body.trim()) return;
    // If the answer is lost, sending again must not make a second message.
    const content = JSON.stringify([fields.to, body]);
    if (draft.tried?.content !== content) draft.tried = { content, msg_id: ulid() };
    if (!fields.to) return change({ error: "Say whom it is for." });
    change({ isSending: true, error: null, warning: null });
    try {
      await prepare?.();
      const sent = await call("send", { from: ME, body, msg_id: draft.tried.msg_id, ...fields });
      const typedSince = draft.text.startsWith(body) ? draft.text.slice(body.length) : draft.text;
      change({ text: typedSince, tried: null, warning: sent.warning });
      onSent?.(sent);
    } catch (error) {
      change({ error: error.message });
    }
    change({ isSending: false });
  }

  function onkeydown(event) {
    if (event.isComposing) return;
    const step = { ArrowDown: 1, ArrowUp: suggestions.length - 1 }[event.key];
    if (!suggestions.length) {
      if (event.key === "Enter" && !event.shiftKey) send(event);
      return;
    }
    if (step !== undefined) change({ choice: (draft.choice + step) % suggestions.length });
    else if (event.key === "Escape") change({ caret: 0 });
    else if (["Enter", "Tab"].includes(event.key))
      mention(suggestions.at(draft.choice), event.target);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  function option(name, index) {
    function onmousedown(event) {
      event.preventDefault();
      mention(name, event.target.closest("form").elements.body);
    }
    const props = { id: `mention-${index}`, role: "option", onmousedown };
    return h(
      "li",
      { ...props, "aria-selected": `${index === draft.choice}` },
      avatar(name),
      who(name),
    );
  }

  const isSuggesting = suggestions.length > 0;
  return h(
    "form.composer",
    { key: id, onsubmit: send },
    isSuggesting &&
      h("ul.mentions", { role: "listbox", "aria-label": "Mentions" }, suggestions.map(option)),
    problem(draft.error),
    draft.warning && h("p.note", { role: "status" }, draft.warning),
    addressee && h("label.addressee", h("span", "To"), addressee),
    h(
      ".box",
      h("textarea", {
        name: "body",
        rows: 1,
        placeholder,
        value: draft.text,
        "aria-label": "Message",
        "aria-autocomplete": "list",
        "aria-activedescendant": isSuggesting && `mention-${draft.choice}`,
        oninput: ({ target }) =>
          change({ text: target.value, caret: target.selectionStart, choice: 0 }),
        onkeydown,
      }),
      h(
        "button.button.primary",
        { "aria-label": "Send", disabled: !draft.text.trim() },
        icon("send"),
      ),
    ),
    h("p.hint", "Enter sends, Shift+Enter adds a line, and @ lists names."),
  );
}

function ulid() {
  const time = [...Date.now().toString(32).padStart(10, "0")].map((digit) => parseInt(digit, 32));
  return [...time, ...crypto.getRandomValues(new Uint8Array(16))]
    .map((n) => BASE32[n % 32])
    .join("");
}
