// The rollouts that wait for a human score, and the scores that can still be corrected.

import { api } from "./api.js";
import { conversation } from "./conversation.js";
import { h } from "./dom.js";
import { badge, count, empty, link, taskText, title, words } from "./elements.js";
import { DECIMAL, parseDecimal } from "./fields.js";

const refusals = new Map();

export function scoreForm({ id, human_score: given, dropped }) {
  async function onsubmit(event) {
    event.preventDefault();
    const form = event.target, score = parseDecimal(form.score.value);
    try {
      if (!(score >= 0 && score <= 1)) throw new Error("Give a number from 0 to 1, such as 0.5.");
      // The server refuses if another score has come in since this one was shown.
      await api("../reviews", { rollout: id, score, replaces: given });
      refusals.delete(id);
      form.reset();
    } catch (error) {
      refusals.set(id, error.message);
    }
    dispatchEvent(new Event("changed"));
  }
  return [
    h("form.line", { onsubmit },
      h("input.wide", { ...DECIMAL, id: `score-${id}`, name: "score", required: true, label: "Score", placeholder: "0 to 1" }),
      h("button.primary", { disabled: dropped !== "awaiting_review" }, given == null ? "Score" : "Correct")),
    h("p.bad", { key: "refusal", role: "status" }, refusals.get(id)),
  ];
}

// The ids of the cards that are in view or typed in. The server goes on listing those.
export function cardsInUse() {
  function isInUse(card) {
    const { top, bottom } = card.getBoundingClientRect();
    return (bottom > 0 && top < innerHeight) || card.matches(":focus-within") || card.querySelector("input").value;
  }
  return [...document.querySelectorAll(".review")].filter(isInUse).map((card) => card.dataset.key).join(" ");
}

function card(each) {
  const { id, step, group, human_score: given, earlier_scores: earlier, trained, dropped } = each;
  return h(".card.stack.review", { key: id },
    h(".line", h("h2", `Step ${step}, group ${group}`), given != null && badge(`scored ${given}`, "good"),
      earlier.length > 0 && h("span.dim", `earlier: ${earlier.join(", ")}`),
      dropped !== "awaiting_review" && badge(`closed: ${trained ? "trained" : words(dropped ?? "unused")}`, "warm")),
    h("p.dim", taskText(each)), conversation(each, true), scoreForm(each));
}

export function reviews({ waiting, correctable, rollouts, scored, kept, now }) {
  const all = [...rollouts, ...scored, ...kept].sort((a, b) => a.step - b.step || a.group - b.group || (a.id < b.id ? -1 : 1));
  if (!all.length) return empty("No rollout waits for a score. A reward part with `use: human` asks for them.");
  const effect = now.is_training ? "A group trains once all its rollouts have a score; until then you can correct one."
    : "This run is not training. Scores are kept, and count only if you resume it for more steps.";
  const open = all.filter((each) => each.dropped === "awaiting_review").length, total = waiting + correctable;
  return [
    title("Review", [`${count(waiting)} waiting, and ${count(correctable)} scored. ${effect}`,
      open < total && [` ${count(open)} of the ${count(total)} are shown, and more come as you score. `,
        link("rollouts", { dropped: "awaiting_review" }, "List them all")]]),
    h(".columns.members", { key: "cards" }, all.map(card)),
  ];
}
