// What the person at the page does, as this host's operator, and how they hear of the outcome.

import { call } from "./api.js";
import { h } from "./dom.js";
import { iconButton, problem } from "./parts.js";
import { redraw } from "./screen.js";

export const ME = "operator";
const underWay = new Set();
let failure = null;

/** A button that runs one operation. With `confirm`, it asks first. */
export function actionButton(label, operation, fields, { confirm: question, style } = {}) {
  const id = JSON.stringify([operation, fields]);
  async function onclick() {
    if (underWay.has(id) || (question && !confirm(question))) return;
    underWay.add(id);
    await attempt(() => call(operation, { me: ME, ...fields }));
    underWay.delete(id);
    redraw();
  }
  return h(
    "button.button",
    { class: style, onclick, "aria-busy": underWay.has(id) && "true" },
    label,
  );
}

export async function attempt(work) {
  showFailure(null);
  await work().catch((error) => showFailure(error.message));
}

function showFailure(message) {
  failure = message;
  redraw();
}

export function failureToast() {
  const dismiss = iconButton("close", "Dismiss", { onclick: () => showFailure(null) });
  return failure && h(".toast", problem(failure), dismiss);
}
