// Shortcuts. Everything can also be reached with Tab.

import { go } from "./router.js";

export function listenForKeys(views) {
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
    if (document.querySelector("dialog[open]")) return;
    const isTyping = event.target.matches("input, textarea, select");
    if (event.key === "Escape") {
      if (isTyping) event.target.blur();
      else document.querySelector("[data-escape]")?.click();
    } else if (!isTyping && shortcut(event.key, views)) {
      event.preventDefault();
    }
  });
}

function shortcut(key, views) {
  if (key === "/") {
    const box = document.querySelector("#query");
    if (box) box.select();
    else go("search");
  } else if (key === "j" || key === "k") {
    const items = [...document.querySelectorAll("main [data-item]")];
    const focused = items.indexOf(document.activeElement);
    items[focused < 0 ? 0 : focused + (key === "j" ? 1 : -1)]?.focus();
  } else if (views[key - 1]) {
    go(views[key - 1].name);
  } else {
    return false;
  }
  return true;
}
