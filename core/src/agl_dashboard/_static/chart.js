// A chart of lines and bands over training steps. Dragging zooms all the charts of a view.

import { h } from "./dom.js";
import { short } from "./elements.js";
import { select } from "./fields.js";
import { amend, place } from "./place.js";

export const TONES = ["accent", "good", "warm", "bad", "teal", "dim"];
export const line = (series, name, tone) => series && { ...series, name, tone };
export const swatch = (tone, opacity = 1) => h("i.swatch", { style: { background: `var(--${tone})`, opacity } });
const percent = (share) => `${(100 * share).toFixed(2)}%`;
let drag = null;

// A few round numbers between the two.
function ticks(low, high, least = 0) {
  const rough = (high - low) / 6, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((each) => each * power >= rough));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap);
}

function range(values, margin) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const room = high > low ? (high - low) * margin : Math.abs(high) / 10 || 0.5;
  return [low - room, high + room];
}

function zoomed(trace) {
  const { from = -Infinity, to = Infinity } = place().query;
  const points = trace.x.map((x, n) => ({ x, y: trace.y[n], low: trace.low?.[n], high: trace.high?.[n] }));
  return { ...trace, points: points.filter(({ x, y }) => y !== null && x >= Number(from) && x <= Number(to)) };
}

function drawing({ points, tone, band, marks }, across, up) {
  const at = (x, y) => `${(100 * across(x)).toFixed(2)} ${(100 * up(y)).toFixed(2)}`;
  const through = (key, list = points) => list.map((point) => at(point.x, point[key])).join("L");
  const style = { color: `var(--${tone})` };
  if (band) return h("path.band", { d: `M${through("low")}L${through("high", points.toReversed())}Z`, style });
  if (marks) return h("path.marks", { d: points.map(({ x, y }) => `M${at(x, y)}h0`).join(""), style });
  const bars = points.filter((each) => each.low != null).map((each) => `M${at(each.x, each.low)}L${at(each.x, each.high)}`);
  const dots = points.length > 60 ? [] : points.map(({ x, y }) => `M${at(x, y)}h0`);
  return h("g", { style }, h("path.curve", { d: `M${through("y")}` }),
    h("path.bars", { d: bars.join("") }), h("path.dots", { d: dots.join("") }));
}

function pointing(traces, [left, right]) {
  function stepAt({ currentTarget, clientX }) {
    const box = currentTarget.getBoundingClientRect();
    return left + ((clientX - box.left) / box.width) * (right - left);
  }
  function onpointermove(event) {
    const step = stepAt(event), plot = event.currentTarget;
    const nearest = (points) => points.reduce((a, b) => Math.abs(b.x - step) < Math.abs(a.x - step) ? b : a);
    const told = traces.filter((each) => !each.band).map(({ name, points }) => [name, nearest(points)]);
    plot.dataset.reading = told.map(([name, { x, y }]) => `${name}: ${short(y)} at step ${x}`).join("\n");
    const [from, to] = [drag ?? step, step].map((each) => (each - left) / (right - left)).sort((a, b) => a - b);
    document.body.style.setProperty("--from", percent(from));
    document.body.style.setProperty("--to", percent(to));
  }
  function onpointerup(event) {
    const [from, to] = [drag ?? stepAt(event), stepAt(event)].sort((a, b) => a - b);
    drag = null;
    if (to - from > (right - left) / 50) amend({ from: Math.floor(from), to: Math.ceil(to) });
  }
  function onpointerdown(event) {
    drag = stepAt(event);
    event.currentTarget.setPointerCapture(event.pointerId);
  }
  return { onpointerdown, onpointermove, onpointerup, onpointercancel: () => drag = null };
}

// A trace has a name, a tone, x, and y or (for a band or error bars) low and high.
// `band` is a band's shade in the legend, and `marks` are points that no line joins.
export function chart(heading, all, tall = false) {
  if (!(all = all.filter(Boolean)).length) return null;
  const traces = all.map(zoomed).filter((trace) => trace.points.length);
  const points = traces.flatMap((trace) => trace.points);
  const title = typeof heading === "string" ? h("h2", heading) : heading;
  if (!points.length) return h(".card", title, h("p.dim", "Nothing in these steps."));
  const steps = range(points.map(({ x }) => x), 0.02);
  const values = range(points.flatMap(({ y, low, high }) => [y, low, high]).filter((each) => each != null), 0.06);
  const across = (x) => (x - steps[0]) / (steps[1] - steps[0]), up = (y) => (values[1] - y) / (values[1] - values[0]);
  const key = ({ name, tone, band }) => h("span", swatch(tone, band), name);
  return h(".card", title, (tall || traces.length > 1) && h(".line.legend", traces.map(key)),
    h(tall ? ".chart.tall" : ".chart", pointing(traces, steps),
      ticks(...values).map((y) => h("span.value", { style: { top: percent(up(y)) } }, h("small", short(y)))),
      ticks(...steps, 1).map((x) => h("span.step", { style: { left: percent(across(x)) } }, h("small", x))),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, traces.map((each) => drawing(each, across, up)))));
}

// The metric to draw, and a heading in which to choose another.
export function metricPicker(names, query, usual) {
  const chosen = [query.metric, ...usual, names[0]].find((name) => names.includes(name));
  const picker = select("Metric", chosen, names.toSorted().map((name) => [name, name]), (metric) => amend({ metric }));
  return [chosen, h(".line", h("h2", "Any metric"), picker)];
}

export function zoomNote({ from, to }) {
  const onclick = () => amend({ from: "", to: "" });
  return from ? h(".line", { key: "zoom" }, `Steps ${from} to ${to}`, h("button", { onclick }, "Show all steps"))
    : h(".line.dim", { key: "zoom" }, "The charts go by step. Drag across one to zoom.");
}
