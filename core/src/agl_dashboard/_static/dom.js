// Builds elements, and brings those on the page up to date without replacing them.
// A string child becomes a text node, so no trace is ever parsed as HTML.

const SVG = new Set(["svg", "g", "path", "line", "circle", "rect", "text"]);
// These hold what people and models wrote, which may run from right to left.
const WRITTEN = new Set(["pre", "bdi", "input"]);
// The reader sets these, by opening a fold or by pointing at a chart. A refresh leaves them.
const BY_THE_READER = new Set(["open", "data-reading"]);

// h("button.primary", { onclick, title: "…" }, "Go"). `key` keeps an element's identity in a list.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  const { style, label, key, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  Object.assign(element.style, style);
  if (WRITTEN.has(tag)) element.dir = "auto";
  element.handlers = {};
  for (const [name, value] of Object.entries({ ...attributes, "aria-label": label, "data-key": key })) {
    if (typeof value === "function") element[name] = element.handlers[name] = value;
    else if (value || value === 0 || value === "") element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;

// An element that stays keeps its focus, its typed text, its scroll and whether it is open.
export function update(parent, content) {
  const present = Map.groupBy(parent.childNodes, identity);
  const wanted = [...h("", content).childNodes].map((fresh) => {
    const kept = present.get(identity(fresh))?.shift();
    return kept ? updateNode(kept, fresh) : fresh;
  });
  for (const node of [...present.values()].flat()) node.remove();
  wanted.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function updateNode(kept, fresh) {
  if (kept.nodeType === Node.TEXT_NODE) {
    if (kept.data !== fresh.data) kept.data = fresh.data;
    return kept;
  }
  for (const name of new Set([...kept.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (BY_THE_READER.has(name) || value === kept.getAttribute(name)) continue;
    if (value === null) kept.removeAttribute(name);
    else kept.setAttribute(name, value);
  }
  for (const name in { ...kept.handlers, ...fresh.handlers }) kept[name] = fresh.handlers[name];
  kept.handlers = fresh.handlers;
  update(kept, [...fresh.childNodes]);
  return kept;
}
