// A plan's tasks from left to right. Only those in view are drawn, so any size stays quick.

import { h } from "../dom.js";
import { icon } from "../icons.js";
import { layOut } from "../layout.js";
import { iconButton } from "../parts.js";
import { go, link } from "../router.js";
import { redraw } from "../screen.js";
import { STATUSES, cost, elapsed, retries } from "./task-facts.js";

const CARDS = { width: 184, height: 88, gapX: 34, gapY: 14 };
const PILLS = { width: 170, height: 26, gapX: 48, gapY: 5 };
const MOST_CARDS = 40;
const MARGIN = 20;
const OVERSCAN = 300;
const [LEAST_ZOOM, LEAST_READABLE_ZOOM, MOST_ZOOM] = [0.4, 0.8, 1.5];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

// There is one graph on the page at a time.
let laidOut = {};
let port = {};

/** `selected` is a task's id. An `inset` graph is as tall as it needs to be, and has no controls. */
export function graph(plan, tasks, { selected, inset = false } = {}) {
  const key = `${plan} ${inset}`;
  if (port.key !== key) port = { key, left: 0, top: 0, width: innerWidth, height: innerHeight };
  const layout = layoutOf(tasks);
  const [width, height] = [layout.width + 2 * MARGIN, layout.height + 2 * MARGIN];
  const zoom = port.zoom ?? Math.max(LEAST_READABLE_ZOOM, Math.min(1, (port.width - 1) / width));
  const chosen = tasks.findIndex((task) => task.task_id === selected);
  const isInView = (left, top, right, bottom) =>
    right * zoom > port.left - OVERSCAN &&
    left * zoom < port.left + port.width + OVERSCAN &&
    bottom * zoom > port.top - OVERSCAN &&
    top * zoom < port.top + port.height + OVERSCAN;
  const related = new Set(
    layout.edges.filter((edge) => touches(edge, chosen)).flatMap(({ from, to }) => [from, to]),
  );

  function node(box, index) {
    const isShown =
      index === chosen || isInView(box.x, box.y, box.x + box.width, box.y + box.height);
    const relation = index === chosen ? "selected" : related.has(index) ? "related" : "";
    return isShown && card(plan, tasks[index], box, relation);
  }

  function measure(element) {
    const { scrollLeft: left, scrollTop: top, clientWidth: width, clientHeight: height } = element;
    if (Object.entries({ left, top, width, height }).every(([name, value]) => port[name] === value))
      return;
    Object.assign(port, { left, top, width, height });
    requestAnimationFrame(redraw);
  }

  function drawn(element, isNew) {
    if (isNew || port.selected !== selected) {
      const card = element.querySelector(".selected");
      card?.scrollIntoView({ block: "nearest", inline: "nearest" });
      if (port.isSteering) card?.focus();
      Object.assign(port, { selected, isSteering: false });
    }
    measure(element);
  }

  function onkeydown(event) {
    if (!ARROWS[event.key] || event.altKey || event.metaKey) return;
    event.preventDefault();
    const next = chosen < 0 ? 0 : nearest(layout.boxes, chosen, ARROWS[event.key]);
    port.isSteering = true;
    go("tasks", { plan, task: tasks[next].task_id });
  }

  const steering = {
    tabindex: 0,
    role: "group",
    "aria-label": "Task graph. Arrow keys move.",
    onkeydown,
  };
  return h(
    ".graph",
    { key, class: `${layout.size === PILLS ? "dense" : ""} ${inset ? "inset" : ""}` },
    h(
      ".viewport",
      { onscroll: ({ target }) => measure(target), drawn, ...(inset ? {} : steering) },
      h(
        ".extent",
        { vars: { width: `${width}px`, height: `${height}px`, zoom, margin: `${MARGIN}px` } },
        h(
          ".canvas",
          layout.blocks.map((block) => h(".block", { vars: place(block) })),
          h("svg.edges", { "aria-hidden": "true" }, edges(layout.routes, tasks, chosen, isInView)),
          layout.boxes.map(node),
        ),
      ),
    ),
    !inset && zoomButtons(zoom),
  );
}

function layoutOf(tasks) {
  if (laidOut.tasks === tasks) return laidOut.layout;
  // A change of status moves nothing.
  const shape = tasks.map((task) => task.task_id).join();
  if (laidOut.shape !== shape) {
    const [size, edges] = [tasks.length > MOST_CARDS ? PILLS : CARDS, edgesOf(tasks)];
    laidOut = { shape, layout: { ...layOut(tasks.length, edges, size), size, edges } };
  }
  laidOut.tasks = tasks;
  return laidOut.layout;
}

/** Dependencies, and from a parent to each subtask that no sibling leads to. */
function edgesOf(tasks) {
  const indexes = new Map(tasks.map((task, index) => [task.task_id, index]));
  const needs = tasks.map((task) =>
    (task.depends_on ?? []).filter((id) => indexes.has(id)).map((id) => indexes.get(id)),
  );
  const needsChild = needs.map((found, index) =>
    found.some((each) => tasks[each].parent === tasks[index].task_id),
  );
  return tasks.flatMap((task, to) => {
    const parent = indexes.get(task.parent);
    const isFirst = parent !== undefined && !needsChild[parent] && !needs[to].length;
    return isFirst ? [{ from: parent, to, isPart: true }] : needs[to].map((from) => ({ from, to }));
  });
}

function touches({ from, to }, node) {
  return from === node || to === node;
}

/** One path for each look, however many edges there are. */
function edges(routes, tasks, chosen, isInView) {
  const paths = { part: "", unmet: "", met: "", lit: "" };
  for (const { stops, edges } of routes) {
    const [first, last] = [stops[0], stops.at(-1)];
    if (!isInView(first.x, -Infinity, last.x, Infinity)) continue;
    const isMet = edges.every(({ from }) => ["completed", "skipped"].includes(tasks[from].status));
    const look = edges[0].isPart ? "part" : isMet ? "met" : "unmet";
    paths[edges.some((edge) => touches(edge, chosen)) ? "lit" : look] += curve(stops);
  }
  return Object.entries(paths).map(([look, d]) => h("path", { class: look, d }));
}

function curve(stops) {
  const level = (box) => Math.round(box.y + box.height / 2);
  const steps = stops.slice(1).map((box, index) => {
    const [start, y] = [stops[index].x + stops[index].width, level(box)];
    const half = (start + box.x) / 2;
    return `H${start}C${half} ${level(stops[index])} ${half} ${y} ${box.x} ${y}`;
  });
  return `M${stops[0].x + stops[0].width} ${level(stops[0])}${steps.join("")}`;
}

function place({ x, y, width, height }) {
  return { x: `${x}px`, y: `${Math.round(y)}px`, w: `${width}px`, h: `${height}px` };
}

function card(plan, task, box, relation) {
  const { task_id, title, status, worker, model } = task;
  // Only the task that broke should look broken.
  const look = task.caused_by
    ? { icon: "stopped", words: `a dependency ${status === "failed" ? status : "was cancelled"}` }
    : STATUSES[status];
  const figures = [elapsed(task), cost(task.usage), retries(task)].filter(Boolean).join(" · ");
  const needs = [...(task.required_all ?? []), ...(task.required_any ?? [])].join(" ");
  return h(
    "a.task",
    {
      key: task_id,
      class: `${look.tone ?? ""} ${task.caused_by ? "blocked" : status} ${relation}`,
      href: link("tasks", { plan, task: task_id }),
      title: [title, look.words, worker, model, figures].filter(Boolean).join("\n"),
      "aria-current": relation === "selected" && "true",
      vars: place(box),
    },
    h(
      ".name",
      h("span", { role: "img", "aria-label": look.words }, icon(look.icon)),
      h("strong", title),
    ),
    box.height === CARDS.height && [
      h("span", worker ?? (needs && `needs ${needs}`)),
      h("span", model),
      h("span.figures", figures || look.words),
    ],
  );
}

function nearest(boxes, from, [dx, dy]) {
  let [best, least] = [from, Infinity];
  boxes.forEach((box, index) => {
    const [x, y] = [box.x - boxes[from].x, box.y - boxes[from].y];
    const [ahead, aside] = [x * dx + y * dy, Math.abs(x * dy) + Math.abs(y * dx)];
    // Sideways, the next column wins. Up and down, this one does.
    const distance = dx ? 1000 * ahead + aside : 1000 * aside + ahead;
    if (ahead > 0 && distance < least) [best, least] = [index, distance];
  });
  return best;
}

function zoomButtons(zoom) {
  function button(name, label, factor) {
    function onclick() {
      port.zoom = factor && Math.min(MOST_ZOOM, Math.max(LEAST_ZOOM, zoom * factor));
      redraw();
    }
    return iconButton(name, label, { onclick });
  }
  return h(
    ".zoom",
    button("minus", "Zoom out", 0.8),
    button("fit", "Reset the zoom"),
    button("plus", "Zoom in", 1.25),
  );
}
