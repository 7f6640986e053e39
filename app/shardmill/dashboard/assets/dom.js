// Builds elements. Strings always become text nodes.

export const byId = (id) => document.getElementById(id);

const isShown = (child) => child !== null && child !== undefined && child !== false;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) {
    if (isShown(child) && child !== "") element.append(child);
  }
  return element;
}

export const el = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const card = (title, ...children) =>
  el("section", { class: "card" }, el("h2", {}, title), ...children);

export const row = (cells, attributes = {}) =>
  el(
    "tr",
    attributes,
    cells.map((cell) => el("td", {}, cell)),
  );

export const head = (headings) =>
  el(
    "thead",
    {},
    el(
      "tr",
      {},
      headings.map((text) => el("th", { scope: "col" }, text)),
    ),
  );

export const table = (name, headings, rows) =>
  el(
    "div",
    { class: "scrolls", tabindex: 0, role: "region", "aria-label": name },
    el(
      "table",
      {},
      head(headings),
      el(
        "tbody",
        {},
        rows.map((cells) => row(cells)),
      ),
    ),
  );

export const chip = (type, name, value, checked) =>
  el("label", { class: "chip" }, el("input", { type, name, value, checked }), value);

/** A list of [name, value] pairs, less those without a value. */
export const facts = (pairs, style = "facts") =>
  el(
    "dl",
    { class: style },
    pairs
      .filter(([, value]) => isShown(value))
      .map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))),
  );

/** A closed section, whose content is built when it is first opened. */
export function folded(summary, build) {
  const details = el("details", {}, el("summary", {}, summary));
  details.addEventListener("toggle", () => details.append(build()), { once: true });
  return details;
}

/** Shows the `backticks` of the API's descriptions as code. */
export const prose = (text = "") =>
  text.split("`").map((part, index) => (index % 2 ? el("code", {}, part) : part));

/** Give `parent` these children, changing only what differs: focus and selection survive a poll. */
export function update(parent, ...children) {
  reconcile(parent, el("div", {}, children));
}

const HANDLERS = ["onclick", "onkeydown", "onpointerdown", "onpointermove"];
const keyOf = (node) => node.dataset?.key;

function reconcile(parent, model) {
  const wanted = [...model.childNodes];
  const keys = new Set(wanted.map(keyOf));
  const keyed = new Map();
  for (const node of [...parent.childNodes].filter(keyOf)) {
    if (keys.has(keyOf(node))) keyed.set(keyOf(node), node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const node of wanted) {
    const twin = keyOf(node) ? keyed.get(keyOf(node)) : next;
    if (twin?.nodeName !== node.nodeName || keyOf(twin) !== keyOf(node)) {
      parent.insertBefore(node, next);
      continue;
    }
    if (twin === next) next = next.nextSibling;
    else parent.insertBefore(twin, next);
    imitate(twin, node);
  }
  while (next) {
    const stale = next;
    next = next.nextSibling;
    stale.remove();
  }
}

function imitate(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = model[name];
  reconcile(node, model);
}
