// How a task's status, time and cost are put into words.

import { h } from "../dom.js";
import { counted, dollars, duration } from "../format.js";
import { badge } from "../parts.js";

// In the order of a progress bar.
export const STATUSES = {
  completed: { words: "completed", icon: "done", tone: "good" },
  skipped: { words: "skipped", icon: "stopped" },
  cancelled: { words: "cancelled", icon: "stopped" },
  failed: { words: "failed", icon: "failed", tone: "bad" },
  in_progress: { words: "running", icon: "running", tone: "busy" },
  assigned: { words: "assigned", icon: "clock", isWaiting: true },
  pending: { words: "pending", icon: "clock", isWaiting: true },
  blocked: { words: "blocked", icon: "ring", isWaiting: true },
};

export function isOpen(status) {
  return status === "in_progress" || Boolean(STATUSES[status].isWaiting);
}

export function statusBadge(status) {
  return badge(STATUSES[status].words, STATUSES[status].tone);
}

export function elapsed({ started_at, finished_at }) {
  if (!started_at) return null;
  if (finished_at) return duration(new Date(finished_at) - new Date(started_at));
  return duration(Math.max(1000, Date.now() - new Date(started_at))).replace(/\.\ds$/, "s");
}

/** A call with no known price never passes for a free one. */
export function cost(usage = []) {
  const priced = usage.filter((each) => each.cost_usd != null);
  if (!priced.length) return usage.length ? `${tokens(usage)}, unpriced` : null;
  const known = dollars(priced.reduce((sum, each) => sum + each.cost_usd, 0));
  return priced.length < usage.length ? `${known} + unpriced` : known;
}

export function tokens(usage) {
  return counted(
    usage.reduce((sum, each) => sum + each.input_tokens + each.output_tokens, 0),
    "token",
  );
}

export function retries({ attempts, retries = 0 }) {
  const again = Math.max(attempts - 1, attempts && retries);
  return again > 0 && `${again} ${again === 1 ? "retry" : "retries"}`;
}

/** [status, "3 failed"] for each status that occurs. */
export function tally(counts) {
  return Object.entries(STATUSES)
    .filter(([status]) => counts[status])
    .map(([status, { words }]) => [status, `${counts[status].toLocaleString()} ${words}`]);
}

export function countsInWords(counts) {
  return tally(counts)
    .map(([, words]) => words)
    .join(", ");
}

export function progress(counts) {
  function part([status]) {
    const { tone, isWaiting } = STATUSES[status];
    return h("span", {
      key: status,
      class: isWaiting ? "waiting" : tone,
      vars: { share: counts[status] },
    });
  }
  return h(
    ".progress",
    { role: "img", "aria-label": countsInWords(counts) },
    tally(counts).map(part),
  );
}
