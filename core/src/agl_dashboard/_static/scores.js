// The words for a score on held-out tasks, and for its change. Validations and evaluations share them.

import { h } from "./dom.js";
import { count, counted, joined, link, signed } from "./elements.js";

export const isJudged = (result) => result.change?.wins != null;

// The run's validations, in the shape of one of its evaluations.
export const validationOf = (status) => ({ ...status, score: status.after, baseline_score: status.before });

export function evaluationName({ model, data }) {
  return ["Evaluation", model && ` of ${model}`, data && ` on ${data}`].filter(Boolean).join("");
}

export function scoredText({ scored, tasks, samples, failed, unfinished }) {
  const whole = samples > 1 ? `${count(tasks * samples)} rollouts of ${counted(tasks, "task")}` : counted(tasks, "task");
  return joined([`${count(scored)} of ${whole} scored`, failed > 0 && `${count(failed)}\u00a0failed`, unfinished > 0 && `${count(unfinished)}\u00a0unfinished`], ", ");
}

export function intervalText({ change: { low, high, pairs }, by }) {
  return ["95% interval ", signed(low), " to ", signed(high), `, over ${counted(pairs, Object.keys(by).length ? "value" : "task")}`];
}

export const KINDS = { fixed: "fixed", broken: "broken", newly_failed: "newly failing", wrong: "still wrong" };
export const JUDGED_KINDS = { fixed: "won", broken: "lost", newly_failed: "newly failing" };

// How many tasks moved, each count leading to its tasks.
export function movedText(result, of) {
  const { change, task_counts: counts } = result;
  if (!counts) return null;
  const some = (kind, text = `${count(counts[kind])} ${KINDS[kind]}`) => counts[kind] ? link("tasks", { of, kind }, text) : text;
  const failing = counts.newly_failed > 0 && some("newly_failed");
  if (!isJudged(result)) return result.baseline_score && joined([some("fixed"), some("broken"), failing], ", ");
  const verdicts = [some("fixed", counted(change.wins, "win")), counted(change.ties, "tie"), some("broken", counted(change.losses, "loss", "losses"))];
  return ["preferred by the judge: ", joined([...verdicts, failing], ", ")];
}

export function wrongText({ task_counts: counts }, of) {
  return counts?.wrong > 0 && link("tasks", { of, kind: "wrong" }, `${count(counts.wrong)} still wrong`);
}

export function lengthWarning({ change }) {
  return change?.length_ratio >= 1.5
    && h("span.warm", `The winning replies are ${change.length_ratio.toFixed(1)} times as long, and judges tend to favour length.`);
}
