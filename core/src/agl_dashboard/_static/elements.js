// The small pieces that every view is made of.

import { h } from "./dom.js";
import { withoutImages } from "./images.js";
import { address } from "./place.js";

const MOST_CHARACTERS = 400;
const STATE_TONES = { running: "good", finished: "dim", stopped: "warm", dead: "bad" };

export const link = (view, query, ...children) => h("a", { href: address(view, query) }, children);
export const count = (value) => value.toLocaleString("en");
export const counted = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;
export const sum = (counts) => Object.values(counts).reduce((total, each) => total + each, 0);
export const short = (value, digits = 4) => String(Number(value.toPrecision(digits)));
export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);
export const stateBadge = (state) => badge(state, STATE_TONES[state]);
export const empty = (text) => h(".card.empty", text);
export const title = (text, about) => h("", { key: "title" }, h("h1", text), h("p.dim", about));
export const words = (name) => name.replaceAll("_", " ");
export const joined = (parts, separator) => parts.filter(Boolean).map((part, n) => [n > 0 && separator, part]);
export const asText = (value, indent) => typeof value === "string" ? value : JSON.stringify(value, null, indent);

// Three decimals, but a small value never reads as zero.
export function number(value) {
  if (value == null) return "–";
  if (Math.abs(value) < 1e-9) return "0.000";
  return Math.abs(value) < 0.0005 ? value.toExponential(1) : value.toFixed(3);
}

export function signed(value) {
  const tone = value >= 1e-9 ? "good" : value <= -1e-9 ? "bad" : "dim";
  return h(`span.${tone}`, (tone === "good" ? "+" : "") + number(value));
}

// A task in one line. A recorded conversation has none, so its first words stand for it.
export function taskText({ id, task, is_recorded: isRecorded, opening }) {
  // Words first: a path or an id says little in a narrow column.
  const spaces = ([, value]) => Number(typeof value === "string" && value.includes(" "));
  const fields = isRecorded ? [...Object.values(task).filter((name) => name !== id), opening || "No words yet."].map((text) => ["", text])
    : Object.entries(task).sort((a, b) => spaces(b) - spaces(a));
  let room = MOST_CHARACTERS;
  const field = ([key, value]) => {
    if (room <= 0) return null;
    const text = withoutImages(asText(value)), shown = text.slice(0, room);
    room -= text.length + key.length;
    return [key && `${key}: `, h("bdi", shown), room <= 0 && "…"];
  };
  return fields.length ? joined(fields.map(field), "  ·  ") : "{}";
}

// On a phone a row becomes a card, and each cell shows its heading.
export function table(headings, rows) {
  headings = headings.filter(Boolean);
  for (const row of rows) headings.forEach((text, column) => row.cells[column].dataset.label = text);
  const head = h("thead", h("tr", headings.map((text) => h("th", text))));
  return h(".card.table", { key: `table ${headings[0]}` }, h("table", head, h("tbody", rows)));
}

// Says which part of a list this is, and leads to the rest.
export function pager(view, query, { page, size, total }) {
  const last = Math.min((page + 1) * size, total);
  return total > size && h(".line.pager", { key: "pager" },
    page > 0 && link(view, { ...query, page: page - 1 || "" }, "← Previous"),
    h("span.dim", `${count(page * size + 1)} to ${count(last)} of ${count(total)}`),
    last < total && link(view, { ...query, page: page + 1 }, "Next →"));
}
