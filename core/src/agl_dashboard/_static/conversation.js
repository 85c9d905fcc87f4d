// One rollout: what was said, and when each thing happened.

import { h } from "./dom.js";
import { badge, fate, link, number, signed } from "./elements.js";
import { withImages } from "./images.js";

function message({ role, content, thought, tool_calls: tools, call }) {
  const text = [content, ...tools.map((tool) => `${tool.name}(${tool.arguments})`)].filter(Boolean).join("\n");
  const token = (logprob) =>
    h("i", { title: `probability ${Math.exp(logprob).toFixed(3)}`, style: { opacity: 1 - 0.8 * Math.exp(logprob) } });
  return h(
    `.message.${call ? "reply" : ""}.${call?.trained ? "trained" : ""}`,
    h(".line", h("b", call?.agent ?? role), call && `${call.tokens} tokens`,
      call?.trained && [badge("trained", "accent"), h("span", "advantage ", signed(call.advantage))],
      call?.cut_off && badge("cut off", "warm")),
    thought && h("details", h("summary.dim", "thinking"), h("pre.dim", thought)),
    h("pre", call?.trained ? h("mark", text) : withImages(text)),
    call && h(".tokens", call.logprobs.map(token)),
  );
}

// When `brief`, all but the last message before the first reply is folded away.
export function conversation(rollout, brief = false) {
  const all = rollout.messages.map(message);
  const folded = brief ? all.splice(0, Math.max(0, rollout.messages.findIndex((each) => each.call) - 1)) : [];
  return h(".stack",
    folded.length > 0 && h("details", h("summary.dim", `${folded.length} earlier`), h(".stack", folded)),
    all.length ? all : h("p.dim", "No model call."),
    rollout.error && h("pre.bad", rollout.error));
}

export function summary(rollout, heading) {
  return h(".card.stack",
    h(".line", h("h2", link("rollout", { id: rollout.id }, heading)), fate(rollout)),
    h(".line", h("span", "reward ", h("b", number(rollout.reward))),
      rollout.advantage != null && h("span", "advantage ", h("b", signed(rollout.advantage)))),
    conversation(rollout, true));
}

const TONES = { model: "accent", tool: "good", reward: "warm" };

export function waterfall(spans) {
  const start = spans[0]?.start;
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
