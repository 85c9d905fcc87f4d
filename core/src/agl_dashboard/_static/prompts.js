// A run's tuned prompts and lessons: each as it is now, and how it came to be.

import { h } from "./dom.js";
import { badge, empty, number, title } from "./elements.js";

const text = (...content) => h("pre", content);

function history({ name, agent, versions }) {
  const heading = agent == null ? name : agent ? `Lessons for ${agent}` : "Lessons", none = h("p.dim", agent == null ? "Empty." : "No lessons.");
  const version = ({ step, score, diff }) => h(".card.stack", { key: step },
    h(".line", h("h2", step ? `Changed at step ${step}` : "At the start"), score != null && badge(`${number(score)} in the race`, "accent")),
    diff.length ? text(diff.map(([tag, words]) => h(tag, words))) : none);
  const latest = versions.at(-1).text;
  return h("section.stack", { key: name },
    h(".card.stack.latest", h("h2", heading), latest ? text(latest) : none),
    versions.length > 1 ? versions.map(version).reverse() : h("p.dim", "It has not changed."));
}

export function prompts({ prompts: all }) {
  if (!all.length) return empty("This run tunes no prompt. --algorithm apo does.");
  return [title("Prompts", "Each as it is now, and then each change against the best before it."), all.map(history)];
}
