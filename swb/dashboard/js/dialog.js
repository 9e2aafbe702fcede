// A form in a modal dialog. It stays open, with what was typed, until it has succeeded.

import { h } from "./dom.js";
import { problem } from "./parts.js";
import { redraw } from "./screen.js";

let open = null;

/** `fields()` draws the inputs, and `submit` gets their values by name. */
export function openDialog({ title, verb, fields, submit }) {
  open = { title, verb, fields, submit };
  redraw();
}

export function field(label, control) {
  return h("label.field", h("span", label), control);
}

export function dialog() {
  if (!open) return null;
  const form = open;

  function onclose() {
    if (open === form) open = null;
    redraw();
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (form.isBusy) return;
    Object.assign(form, { isBusy: true, error: null });
    redraw();
    try {
      await form.submit(new FormData(event.target));
      event.target.parentElement.close();
    } catch (error) {
      form.error = error.message;
    }
    form.isBusy = false;
    redraw();
  }

  const cancel = { type: "button", onclick: ({ target }) => target.closest("dialog").close() };
  const drawn = (element, isNew) => isNew && element.showModal();
  return h(
    "dialog",
    { key: form, "aria-label": form.title, onclose, drawn },
    h(
      "form.form",
      { onsubmit },
      h("h2", form.title),
      form.fields(),
      problem(form.error),
      h(
        "footer",
        h("button.button", cancel, "Cancel"),
        h("button.button.primary", { "aria-busy": form.isBusy && "true" }, form.verb),
      ),
    ),
  );
}
