// Builds elements. A string child becomes a text node, so no trace is ever parsed as HTML.

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    const { style, label, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
    if (label) element.setAttribute("aria-label", label);
  }
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export function address(view, query = {}) {
  const run = new URLSearchParams(location.hash.split("?")[1]).get("run");
  const given = Object.entries({ run, ...query }).filter(([, value]) => value || value === 0);
  return `#${view}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

export const link = (view, query, ...children) => h("a", { href: address(view, query) }, children);
export const number = (value) => value == null ? "–" : value.toFixed(3);
export const count = (value) => value.toLocaleString("en");
export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const empty = (text) => h(".card.empty", text);
export const title = (text, about) => h("", h("h1", text), h("p.dim", about));
export const words = (name) => name.replaceAll("_", " ");

export function signed(value) {
  const tone = value > 0 ? "good" : value < 0 ? "bad" : "dim";
  return h(`span.${tone}`, (value > 0 ? "+" : "") + number(value));
}

export function taskText(task) {
  const shown = (value) => typeof value === "string" ? value : JSON.stringify(value);
  // Words first: a path or an id says little in a narrow column.
  const spaces = ([, value]) => Number(typeof value === "string" && value.includes(" "));
  const fields = Object.entries(task).sort((a, b) => spaces(b) - spaces(a));
  return fields.map(([key, value]) => `${key}: ${shown(value)}`).join("  ·  ").slice(0, 400) || "{}";
}

export function table(headings, rows) {
  const head = h("thead", h("tr", headings.map((text) => h("th", text))));
  return h(".card.table", h("table", head, h("tbody", rows)));
}

export function fate(rollout) {
  if (rollout.trained) return badge("trained", "accent");
  if (rollout.dropped) return badge(words(rollout.dropped), rollout.status === "failed" ? "bad" : "warm");
  return badge(rollout.status, "dim");
}
