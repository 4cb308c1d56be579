// Builds and updates elements. A string only ever becomes a text node or an attribute's value.

export const byId = (id) => document.getElementById(id);

const isShown = (value) => value !== null && value !== undefined && value !== false;
const listOf = (children) => children.flat(Infinity).filter((child) => isShown(child) && child !== "");

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...listOf(children));
  return element;
}

/** `tag` may carry classes, as in "span.pill.good". The attributes may be left out. */
export function el(tag, ...rest) {
  const [name, ...classes] = tag.split(".");
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const element = document.createElement(name);
  return filled(element, { class: classes.join(" ") || null, ...attributes }, rest);
}

export function svg(name, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

/** A message of tokenroom's. Backticks mark commands, but one inside a name is text. */
export function prose(text) {
  return text.split(/(?<![^\s(])`([^`]+)`/).map((part, index) => (index % 2 ? el("code", part) : part));
}

export function empty(title, advice, ...extras) {
  return el("div.empty", el("strong", title), advice && el("p", prose(advice)), extras);
}

export function heading(mood, title, words) {
  return [el("h1", el(`span.dot.${mood}`), title), el("p", prose(words))];
}

/** Columns are [title, class]. Rows are {key, cells}. */
export function table(label, columns, rows) {
  const head = columns.map(([title, kind]) => el("th", { scope: "col", class: kind }, title));
  const cell = (content, n) => el("td", { class: columns[n][1], "data-title": columns[n][0] }, content);
  const body = rows.map(({ key, cells }) => el("tr", { "data-key": key }, cells.map(cell)));
  const region = { tabindex: 0, role: "region", "aria-label": label };
  return el("div.scroll", region, el("table", el("thead", el("tr", head)), el("tbody", body)));
}

/** Makes these the children of `parent`. What is there stays, with its focus and its selection. */
export function show(parent, ...children) {
  const nodes = listOf(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const spare = new Map();
  for (const node of parent.childNodes) {
    const kind = kindOf(node);
    if (!spare.has(kind)) spare.set(kind, []);
    spare.get(kind).push(node);
  }
  const wanted = nodes.map((node) => update(spare.get(kindOf(node))?.shift(), node));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function update(old, fresh) {
  if (!old) return fresh;
  if (old.isEqualNode(fresh)) return old;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice.
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  show(old, [...fresh.childNodes]);
  return old;
}

/** Handles clicks on every present and future element with this `data-action`. */
export function onAction(name, handle) {
  document.addEventListener("click", (event) => {
    const control = event.target.closest(`[data-action="${name}"]`);
    if (control) handle(control);
  });
}
