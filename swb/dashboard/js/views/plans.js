// The list of plans, and the form for a new task.

import { ME } from "../actions.js";
import { call } from "../api.js";
import { field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import { icon } from "../icons.js";
import { live } from "../live.js";
import { card, empty, loaded, page, time } from "../parts.js";
import { go, link } from "../router.js";
import { graph } from "./graph.js";
import { labelOf, roster } from "./sessions.js";
import { countsInWords, progress } from "./task-facts.js";

const PAGE = 50;
const MOST_PLANS = 1000;
const MOST_INSET_TASKS = 12;

export function plansPage(limit = PAGE) {
  const advice =
    "Post one here, or run `swb ask GOAL` to have a model plan and carry out the work.";
  function list({ plans, has_more }) {
    if (!plans.length) return empty("tasks", "No tasks yet", advice);
    const more = h(
      "a",
      { href: link("tasks", { limit: Math.min(MOST_PLANS, 4 * limit) }) },
      "Older plans",
    );
    return [
      h("ul.rows.plans", plans.map(row)),
      has_more && limit < MOST_PLANS && h("p.advice", more),
    ];
  }
  const plans = live("overview_plans", { limit: Number(limit) });
  return page("Tasks", newTaskButton("New task", "primary"), h(".card", loaded(plans, list)));
}

export function latestPlanCard() {
  const [latest] = live("overview_plans", { limit: 1 }).data?.plans ?? [];
  if (!latest) return null;
  const seeAll = h("a", { href: link("tasks"), "aria-label": "See all plans" }, "See all");
  if (size(latest) === 1 || size(latest) > MOST_INSET_TASKS) {
    return card("Latest plan", seeAll, h("ul.rows", row(latest)));
  }
  const tasks = live("overview_plan", { task_id: latest.plan }).data?.tasks;
  const summary = h(
    "a.quiet.muted",
    { href: link("tasks", { plan: latest.plan }) },
    countsInWords(latest.counts),
  );
  return card(latest.title, summary, tasks && graph(latest.plan, tasks, { inset: true }));
}

export function size({ counts }) {
  return Object.values(counts).reduce((sum, count) => sum + count);
}

function row(summary) {
  const { plan, title, counts, created_by, created_at } = summary;
  const href = link("tasks", { plan, task: size(summary) === 1 && plan });
  const facts = `${counted(size(summary), "task")} from ${created_by}: ${countsInWords(counts)}`;
  return h(
    "li",
    { key: plan },
    h("a.cover", { href, "data-item": true }, h("strong", title), h("span", facts)),
    progress(counts),
    h("span.muted", time(created_at)),
  );
}

/** With `after`, the new task depends on that one, and so joins its plan. */
export function newTaskButton(label, style, after) {
  return h(
    "button.button",
    { class: style, onclick: () => askForTask(after) },
    icon("plus"),
    label,
  );
}

function askForTask(after) {
  function fields() {
    const sessions = roster().data?.peers ?? [];
    const options = sessions.map((peer) =>
      h("option", { key: peer.agent_id, value: peer.agent_id }, labelOf(peer)),
    );
    return [
      field("Title", h("input", { name: "title", required: true, maxlength: 500 })),
      field(
        "Brief",
        h("textarea", {
          name: "description",
          rows: 5,
          placeholder: "All that the taker needs to know",
        }),
      ),
      h(
        ".pair",
        field(
          "Assign to",
          h("select", { name: "assigned_to" }, h("option", { value: "" }, "Anyone"), options),
        ),
        field("Required tags", h("input", { name: "tags", placeholder: "write tier:frontier" })),
      ),
    ];
  }
  async function submit(values) {
    const { task_id } = await call("task_create", {
      me: ME,
      title: values.get("title"),
      description: values.get("description"),
      assigned_to: values.get("assigned_to") || null,
      required_all: values
        .get("tags")
        .split(/[\s,]+/)
        .filter(Boolean),
      depends_on: after ? [after.task_id] : [],
    });
    go("tasks", { task: task_id });
  }
  openDialog({
    title: after ? `New task, after “${after.title}”` : "New task",
    verb: "Create",
    fields,
    submit,
  });
}
