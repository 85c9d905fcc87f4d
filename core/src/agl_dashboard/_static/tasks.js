// Each held-out task: at the first validation and the last, or under an evaluation's models.

import { summary } from "./conversation.js";
import { h } from "./dom.js";
import { count, empty, joined, link, number, pager, signed, stateBadge, table, taskText, title } from "./elements.js";
import { select } from "./fields.js";
import { outcome } from "./outcomes.js";
import { amend } from "./place.js";
import { evaluationName, intervalText, isJudged, JUDGED_KINDS, KINDS, lengthWarning, movedText, scoredText, validationOf, wrongText } from "./scores.js";

function headline(result, of) {
  const { score, baseline_score: before, change } = result;
  const means = before ? `From ${number(before.mean_reward)} to ${number(score.mean_reward)}` : `Score ${number(score.mean_reward)}`;
  const counts = joined([movedText(result, of), wrongText(result, of)], "; ");
  return [means, change && [": ", signed(change.difference), " (", intervalText(result), ")"], ". ", scoredText(score),
    counts.length > 0 && ["; ", counts], ". ", lengthWarning(result)];
}

function labels({ source, validation }, { model, baseline }) {
  if (source !== "validation") return [`Baseline ${baseline ?? ""}`, `Model ${model ?? ""}`];
  return [`Before, at step ${validation[0].step}`, `${validation.length > 1 ? "After, at" : "At"} step ${validation.at(-1).step}`];
}

export function tasks(data, query) {
  const { sources, source, evaluations, tasks: shown, chosen, pair, paging } = data;
  if (!sources.length) return empty("No held-out task has been scored. --val and agl eval score them.");
  const result = source === "validation" ? validationOf(data) : evaluations[source], isPair = Boolean(result.baseline_score);
  const name = (of) => of === "validation" ? "Validation" : `${Number(of) + 1}. ${evaluationName(evaluations[of])}`;
  const kinds = Object.entries(isJudged(result) ? JUDGED_KINDS : KINDS).filter(([kind]) => isPair || kind === "wrong");
  const row = (task) => h(task.index === chosen ? "tr.chosen" : "tr", { key: task.index },
    h("td.task", link("tasks", { ...query, task: task.index }, taskText(task))),
    isPair && h("td", number(task.before)), h("td", number(task.after)), isPair && h("td", signed(task.change)), h("td", outcome(task)));
  return [
    title("Held-out tasks", headline(result, source)),
    h(".line", { key: "filters" },
      select("Tasks of", source, sources.map((of) => [of, name(of)]), (of) => amend({ of, kind: "", task: "", page: "" })),
      source !== "validation" && stateBadge(result.state),
      select("Which tasks", query.kind, [["", "all tasks"], ...kinds], (kind) => amend({ kind, task: "", page: "" })),
      h("span.dim", `${count(paging.total)} listed.`)),
    h(".columns.halves", { key: "pair" }, pair.map((each, n) => summary(each, labels(data, result).at(n - pair.length)))),
    shown.length ? table(["Task", isPair && "Before", isPair ? "After" : "Reward", isPair && "Change", "Outcome"], shown.map(row)) : empty("No task fits."),
    pager("tasks", { ...query, task: "" }, paging),
  ];
}
