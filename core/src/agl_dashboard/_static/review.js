// The rollouts that wait for a human score, and the scores that can still be corrected.

import { api } from "./api.js";
import { conversation } from "./conversation.js";
import { h } from "./dom.js";
import { badge, count, empty, taskText, title } from "./elements.js";

const refusals = new Map();

function card(each) {
  async function onsubmit(event) {
    event.preventDefault();
    const form = event.target;
    try {
      // The server refuses if another score has come in since this one was shown.
      await api("../reviews", { rollout: each.id, score: form.score.valueAsNumber, replaces: each.human_score });
      refusals.delete(each.id);
      form.reset();
    } catch (error) {
      refusals.set(each.id, error.message);
    }
    dispatchEvent(new Event("changed"));
  }
  const scored = each.human_score != null;
  const score = { name: "score", type: "number", min: 0, max: 1, step: "any", required: true, label: "Score", placeholder: "0 to 1" };
  return h(".card.stack", { key: each.id },
    h(".line", h("h2", `Step ${each.step}, group ${each.group}`), scored && badge(`scored ${each.human_score}`, "good"),
      each.earlier_scores?.length > 0 && h("span.dim", `earlier: ${each.earlier_scores.join(", ")}`)),
    h("p.dim", taskText(each.task)), conversation(each, true),
    h("form.line", { onsubmit }, h("input.wide", { ...score, id: `score-${each.id}` }), h("button.primary", scored ? "Correct" : "Score")),
    h("p.bad", { role: "status" }, refusals.get(each.id)));
}

export function reviews({ waiting, rollouts, scored }) {
  const all = [...rollouts, ...scored].sort((a, b) => a.place - b.place);
  if (!all.length) return empty("No rollout waits for a score. A reward part with `use: human` asks for them.");
  return [
    title("Review", `${count(waiting)} waiting. A group trains once all its rollouts have a score; until then you can correct one.`),
    h(".columns.members", all.map(card)),
  ];
}
