// The small pieces that every view is made of.

import { h } from "./dom.js";
import { withoutImages } from "./images.js";
import { address } from "./place.js";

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
  const shown = (value) => withoutImages(typeof value === "string" ? value : JSON.stringify(value));
  // Words first: a path or an id says little in a narrow column.
  const spaces = ([, value]) => Number(typeof value === "string" && value.includes(" "));
  const fields = Object.entries(task).sort((a, b) => spaces(b) - spaces(a));
  return fields.map(([key, value]) => `${key}: ${shown(value)}`).join("  ·  ").slice(0, 400) || "{}";
}

// On a phone a row becomes a card, and each cell shows its heading.
export function table(headings, rows) {
  for (const row of rows) headings.forEach((text, column) => row.cells[column].dataset.label = text);
  const head = h("thead", h("tr", headings.map((text) => h("th", text))));
  return h(".card.table", h("table", head, h("tbody", rows)));
}

export function select(label, chosen, options, onchoose) {
  const option = ([value, text]) => h("option", { key: value, value, selected: value === chosen }, text);
  return h("select", { label, onchange: (event) => onchoose(event.target.value) }, options.map(option));
}

export function changeText({ difference, low, high, pairs }) {
  return [signed(difference), " (95% interval ", signed(low), " to ", signed(high), `, over ${count(pairs)} tasks)`];
}

export function fate(rollout) {
  if (rollout.trained) return badge("trained", "accent");
  if (rollout.dropped) return badge(words(rollout.dropped), rollout.status === "failed" ? "bad" : "warm");
  return badge(rollout.status, "dim");
}
