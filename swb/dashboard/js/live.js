// Answers that keep themselves up to date for as long as a view asks for them.

import { Refusal, post } from "./api.js";
// agentd writes this one, from the `changed_by` that each operation declares.
import { CHANGED_BY } from "./changed-by.js";
import { redraw } from "./screen.js";

// Under a flood of events an answer rests for this many times as long as it took, which leaves
// agentd most of its time for the agents. A short burst is answered with no rest.
const REST_RATIO = 4;
const BURST_MS = 150;

const queries = new Map();

/** The latest { data, error } of a read operation. Both are undefined until it first answers. */
export function live(operation, fields = {}) {
  const key = JSON.stringify([operation, fields]);
  if (!queries.has(key)) queries.set(key, new Query(operation, fields));
  const query = queries.get(key);
  query.isUsed = true;
  return query;
}

/** After each drawing: stop following what it didn't ask for. */
export function dropUnused() {
  for (const [key, query] of queries) {
    if (!query.isUsed) {
      queries.delete(key);
      query.isStale = false;
    }
    query.isUsed = false;
  }
}

export function refresh(kinds) {
  for (const query of queries.values()) {
    if (CHANGED_BY[query.operation]?.some((kind) => kinds.has(kind))) query.refresh();
  }
}

export function refreshAll() {
  for (const query of queries.values()) query.refresh();
}

class Query {
  #text;
  #isLoading = false;
  #restedAt = 0;

  constructor(operation, fields) {
    this.operation = operation;
    this.fields = fields;
    this.refresh();
  }

  async refresh() {
    this.isStale = true;
    if (this.#isLoading) return;
    this.#isLoading = true;
    while (this.isStale) {
      const owedMs = this.#restedAt - performance.now() - BURST_MS * REST_RATIO;
      if (owedMs > 0) await new Promise((resume) => setTimeout(resume, owedMs));
      this.isStale = false;
      const started = performance.now();
      await this.#load();
      const tookMs = Math.min(performance.now() - started, 1000);
      this.#restedAt = Math.max(this.#restedAt, started) + tookMs * (1 + REST_RATIO);
    }
    this.#isLoading = false;
  }

  async #load() {
    try {
      const text = await (await post(this.operation, this.fields)).text();
      if (text === this.#text) return;
      [this.#text, this.data, this.error] = [text, JSON.parse(text), undefined];
    } catch (error) {
      // While agentd is away, what we last heard is better than nothing. A banner says how old.
      if (error instanceof Refusal || !this.data) {
        [this.#text, this.data, this.error] = [undefined, undefined, error];
      }
    }
    redraw();
  }
}
