// Views describe the page with `h`, and `patch` makes the document match.
// A string only ever becomes a text node or an attribute's value, so no text can become markup.

const SVG = "http://www.w3.org/2000/svg";
// These have a live state that their attribute only initialises.
const PROPERTIES = new Set(["value", "checked"]);
const drawnFrom = new WeakMap();

/**
 * h("a.button.small", { href, onclick }, "text", children)
 *
 * Special props: `key` keeps an element with its item when a list changes; `vars` sets CSS
 * variables, as the security policy forbids `style`; `drawn(element, isNew)` runs after each patch.
 */
export function h(selector, ...rest) {
  const props = rest[0]?.constructor === Object ? rest.shift() : {};
  const [tag, ...classes] = selector.split(".");
  if (props.class) classes.push(props.class);
  return new Description(tag || "div", { ...props, class: classes.join(" ") || null }, flat(rest));
}

class Description {
  constructor(tag, props, children) {
    this.tag = tag;
    this.props = props;
    this.children = children;
  }
}

function flat(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Description ? child : String(child)));
}

export function patch(parent, ...children) {
  const afterwards = [];
  patchChildren(parent, flat(children), afterwards);
  for (const run of afterwards) run();
}

// Children with no key are matched by kind and order, so a banner that appears above a form
// doesn't cost the form its focus.
function identity(child) {
  return child instanceof Description ? (child.props.key ?? kindOf(child)) : "#text";
}

function kindOf({ tag, props }) {
  return `${tag}.${props.class?.split(" ", 1)[0]}`;
}

function patchChildren(parent, children, afterwards) {
  const spare = new Map();
  for (let node = parent.lastChild; node; node = node.previousSibling) {
    const id = identity(drawnFrom.get(node));
    spare.get(id)?.push(node) ?? spare.set(id, [node]);
  }
  const reused = children.map((child) => spare.get(identity(child))?.pop());
  for (const nodes of spare.values()) for (const node of nodes) node.remove();

  let next = parent.firstChild;
  children.forEach((child, index) => {
    const node = reused[index] ?? create(parent, child);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
    if (child instanceof Description) patchElement(node, child, afterwards);
    else if (node.data !== child) node.data = child;
  });
}

function create(parent, child) {
  if (!(child instanceof Description)) return document.createTextNode(child);
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, child.tag) : document.createElement(child.tag);
}

function patchElement(element, description, afterwards) {
  const before = drawnFrom.get(element);
  if (before === description) return;
  drawnFrom.set(element, description);
  patchChildren(element, description.children, afterwards);
  const [old, props] = [before?.props ?? {}, description.props];
  for (const name in old) if (!(name in props)) setProp(element, name, null);
  for (const name in props) {
    const current = PROPERTIES.has(name) ? element[name] : old[name];
    if (props[name] !== current) setProp(element, name, props[name]);
  }
  if (props.drawn) afterwards.push(() => props.drawn(element, !before));
}

function setProp(element, name, value) {
  if (name === "key" || name === "drawn") return;
  if (name === "vars") {
    for (const variable in value) element.style.setProperty(`--${variable}`, value[variable]);
  } else if (name.startsWith("on") || PROPERTIES.has(name)) {
    element[name] = value;
  } else if (value == null || value === false) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true ? "" : value);
  }
}
