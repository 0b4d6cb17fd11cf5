// Elements are only ever built from text nodes and attributes, so nothing that a user wrote can become markup.

const $ = (id) => document.getElementById(id);

/** h("p.quiet", {title}, "text", child). Children may be nested lists, and false or null is left out. */
function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const drawn = tag === "svg" || tag === "path";
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [key, value] of children[0]?.constructor === Object ? Object.entries(children.shift()) : []) {
    put(element, key, value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function put(element, key, value) {
  if (key === "style") element.style.cssText = value; // the CSP forbids the style attribute, but not cssText
  else element.setAttribute(key, value);
}

/**
 * Updates the parent's children in place to match `children`, so that focus, tooltips and selections outlast a poll.
 * A child with a `data-key` is matched with the one that had that key, and any other by its order among its kind.
 */
function show(parent, ...children) {
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const unused = Map.groupBy(parent.childNodes, kindOf);
  const wanted = present(children).map((child) => {
    const node = child instanceof Node ? child : new Text(child);
    const old = unused.get(kindOf(node))?.shift();
    if (old && !old.isEqualNode(node)) update(old, node);
    return old ?? node;
  });
  for (const node of [...unused.values()].flat()) node.remove();
  // Moving a node takes its focus away, so the others move around the one that has it.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(old, node) {
  if (old instanceof Text) return void (old.data = node.data);
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) put(old, name, value);
  show(old, [...node.childNodes]);
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const amount = (value) => (value === null ? "–" : compact.format(value < 10 ? +value.toFixed(2) : value));

function duration(seconds) {
  if (seconds === null) return "–";
  if (seconds < 0.9995) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  return `${seconds.toFixed(seconds < 10 ? 2 : seconds < 100 ? 1 : 0)} s`;
}

function bytes(size) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(size) / 3)));
  return `${+(size / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}
