// When each thing in a rollout happened.

import { h } from "./dom.js";
import { withImages } from "./images.js";

const TONES = { model: "accent", tool: "good", reward: "warm" };

export function waterfall(spans) {
  if (!spans.length) return h("p.dim", "None.");
  const start = spans[0].start;
  const length = spans.reduce((most, span) => Math.max(most, span.end - start), 1e-9);
  const children = Map.groupBy(spans, (span) => span.parent_id);
  const known = new Set(spans.map((span) => span.id));
  const root = spans.find((span) => span.kind === "rollout");
  const loose = spans.filter((span) => span !== root && !known.has(span.parent_id));

  function rows(span, depth) {
    const seconds = span.end - span.start;
    const place = { marginLeft: `min(${(100 * (span.start - start)) / length}%, 100% - 3px)`, width: `${(100 * seconds) / length}%` };
    const below = [...(children.get(span.id) ?? []), ...(span === root ? loose : [])];
    return [
      h("details.span",
        h("summary",
          h("span", { style: { paddingLeft: `${depth * 12}px` } }, span.name, " ", span.kind !== span.name && h("span.dim", span.kind)),
          h(`span.track.${span.error ? "bad" : TONES[span.kind] ?? "dim"}`, h("i", { style: place })),
          h("span.dim", seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`)),
        h("pre", span.error && `${span.error}\n`, withImages(JSON.stringify(span.attributes, null, 2)))),
      below.sort((a, b) => a.start - b.start).map((child) => rows(child, depth + 1)),
    ];
  }
  return h("", (root ? [root] : loose).map((span) => rows(span, 0)));
}
