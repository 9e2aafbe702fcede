// Attachments, each a button that downloads it.

import { attempt } from "../actions.js";
import { request } from "../api.js";
import { h } from "../dom.js";
import { byteSize } from "../format.js";
import { icon } from "../icons.js";
import { redraw } from "../screen.js";

const KEPT_MS = 60_000; // Time for the browser to start saving it.
const underWay = new Set();

/** `id` is that of their message or task. */
export function fileList(id, files = []) {
  return files.length > 0 && h(".tags.files", files.map((file) => fileButton(id, file)));
}

function fileButton(id, { name, size }) {
  const path = `/v1/download?${new URLSearchParams({ id, name })}`;
  async function onclick() {
    if (underWay.has(path)) return;
    underWay.add(path);
    await attempt(() => save(path, name));
    underWay.delete(path);
    redraw();
  }
  return h(
    "button.button.small",
    { key: name, onclick, title: `Download ${name}`, "aria-busy": underWay.has(path) && "true" },
    icon("documents"),
    name,
    h("span.muted", byteSize(size)),
  );
}

// A plain link can't carry the page's key.
async function save(path, name) {
  const href = URL.createObjectURL(await (await request(path)).blob());
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEPT_MS);
}
