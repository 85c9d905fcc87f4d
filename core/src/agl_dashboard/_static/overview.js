// One run: its figures, what the diagnosis makes of them, and its curves.

import { chart, line, metricPicker, TONES, zoomNote } from "./chart.js";
import { h } from "./dom.js";
import { count, counted, empty, joined, link, number, short, signed, stateBadge, sum, table, words } from "./elements.js";
import { agentRewards } from "./outcomes.js";
import { evaluationName, intervalText, lengthWarning, movedText, scoredText, validationOf, wrongText } from "./scores.js";

const band = (low, high, name, shade) => low && high && { x: low.x, y: [], low: low.y, high: high.y, name, tone: "accent", band: shade };
const tiles = (key, ...all) => h(".tiles", { key }, all);

function tile(label, value, ...notes) {
  return h(".card", { key: label }, h("p.dim", label), h("b", value), notes.filter(Boolean).map((note) => h("p.dim", note)));
}

function rolloutsTile({ rollouts, dropped, hosted }) {
  const some = (total, text, view, query) => total > 0 && link(view, query, `${count(total)} ${text}`);
  const open = rollouts.queued + rollouts.running;
  if (hosted) return tile("Conversations", count(sum(rollouts)), some(open, "waiting for a reward", "rollouts", { status: "running" }));
  return tile("Rollouts", count(sum(rollouts)),
    joined([`${count(rollouts.succeeded)} finished`, some(rollouts.failed, "failed", "rollouts", { status: "failed" }),
      open > 0 && `${count(open)} under way`, some(rollouts.cancelled, "cancelled", "rollouts", { status: "cancelled" })], ", "),
    some(sum(dropped), "dropped", "dropped", {}));
}

function scoreTile(label, result, of) {
  const { score, agent_rewards: own } = result;
  return tile(label, number(score.mean_reward), scoredText(score), Object.keys(own).length > 0 && agentRewards(own), wrongText(result, of));
}

function changeTile(result, of, since) {
  const { change, baseline_score: before } = result;
  const mayBeChance = change?.difference && change.low <= 0 && change.high >= 0 ? ", so it may be chance" : "";
  return before && tile("Change", signed(change?.difference), since, change ? [intervalText(result), mayBeChance] : "too few tasks have both scores",
    movedText(result, of), lengthWarning(result));
}

function constantTile({ constant }) {
  const answer = constant && constant.answer.slice(0, 40) + (constant.answer.length > 40 ? "…" : "");
  return constant && tile("A constant answer", `${(100 * constant.share).toFixed(1)}%`, ["would be right, by always saying “", h("bdi", answer), "”"]);
}

function byValue({ by, baseline_score: before }) {
  const row = ([value, own]) => h("tr", h("td.prose", h("bdi", value)), h("td", count(own.tasks)),
    before && h("td", number(own.before)), h("td", number(own.after)));
  const rows = Object.entries(by).map(row);
  return rows.length > 0 && h("details", h("summary.dim", `The score for each of ${counted(rows.length, "value")}`),
    table(["Value", "Tasks", before && "Before", "Score"], rows));
}

function evaluation(each, of) {
  const { baseline, baseline_score: before } = each;
  return h("section.stack", { key: `evaluation-${of}` },
    h(".line", h("h2", link("tasks", { of }, evaluationName(each))), stateBadge(each.state)),
    each.error && h("p.warm", `It stopped: ${each.error}`),
    tiles("scores", scoreTile("Score", each, of),
      (baseline || before) && tile("Baseline", number(before?.mean_reward), baseline, before ? scoredText(before) : "not begun"),
      changeTile(each, of), constantTile(each)),
    byValue(each));
}

function recorded(status) {
  const [{ model, score } = {}] = status.evaluations;
  return h("section.stack", { key: "recorded" }, h("h2", `Conversations with ${model ?? "the model"}`),
    tiles("scores", tile("Mean reward", number(score?.mean_reward), score && `${count(score.scored)} of ${count(score.tasks)} rewarded`),
      rolloutsTile(status)));
}

function training(status) {
  const { step, best_step: best, training: [first, last = first], validation, after, before, agreement } = status;
  const result = validationOf(status), pairs = agreement && sum(agreement);
  return h("section.stack", { key: "training" },
    tiles("scores",
      tile("Step", count(step), before && best != null && `the best checkpoint is step ${count(best)}`),
      last && tile("Training reward", number(last.mean_reward), `at step ${count(last.step)}`,
        first !== last && `${number(first.mean_reward)} at step ${count(first.step)}`),
      after && scoreTile("Validation", result, "validation"),
      changeTile(result, "validation", before && `from ${number(before.mean_reward)} at step ${count(validation[0].step)}`),
      constantTile(result),
      agreement && tile("The judge and people", `${count(agreement.agreed)} of ${count(pairs)}`, `pairs agree, and it calls ${count(agreement.tied)} a tie`),
      rolloutsTile(status)),
    byValue(result));
}

function validationLine({ validation, validation_intervals: intervals }) {
  const edge = (name) => validation.map(({ step }) => intervals.find((each) => each.step === step)?.[name]);
  const points = { x: validation.map((each) => each.step), y: validation.map((each) => each.mean_reward), low: edge("low"), high: edge("high") };
  return line(validation.length > 0 && points, intervals.length ? "validation, with its 95% interval" : "validation", "good");
}

function stepControl({ step_control: control, series: { step_kl: moved, rate_factor: rate, steps_undone: undone } }) {
  if (!control) return null;
  const { step, step_kl: last, rate_factor: factor, steps_undone: times } = control;
  const marked = rate?.x.flatMap((x, n) => undone?.x.includes(x) ? [[x, rate.y[n]]] : []) ?? [];
  const marks = marked.length > 0 && { x: marked.map(([x]) => x), y: marked.map(([, y]) => y), marks: true };
  return h("section.stack", { key: "control" },
    h("p.dim", `Step ${count(step)} moved the policy by ${last == null ? "–" : short(last, 2)} nats a token`,
      factor != null && `, at ${short(factor, 2)} times the learning rate`, `. ${counted(times, "update was", "updates were")} undone.`),
    h(".columns.halves",
      chart("KL of one step, nats a token", [line(moved, "KL", "accent")]),
      chart("Multiple of the learning rate", [line(rate, "rate", "accent"), line(marks, "after undoing", "bad")])));
}

function curves(status, query) {
  const { series } = status, [chosen, picker] = metricPicker(Object.keys(series), query, ["best_reward", "loss"]);
  const agents = Object.keys(series).filter((name) => name.startsWith("agent_reward/")).sort();
  const columns = (key, ...charts) => charts.some(Boolean) && h(`.columns.${key}`, { key }, charts);
  return [
    zoomNote(query),
    columns("halves",
      chart("Reward", [line(series.reward, "training", "accent"), validationLine(status)], true),
      chart("Distribution of the training reward", [
        band(series.reward_p10, series.reward_p90, "10th to 90th percentile", 0.16),
        band(series.reward_p25, series.reward_p75, "25th to 75th", 0.35), line(series.reward_p50, "median", "accent")], true),
      chart("Each agent's own reward", agents.map((name, n) => line(series[name], name.replace(/.*?\//, ""), TONES[n % TONES.length])), true)),
    stepControl(status),
    columns("thirds",
      chart("Entropy, nats a token", [line(series.entropy, "entropy", "accent")]),
      chart("KL from the start, nats a token", [line(series.kl, "KL", "accent")]),
      chart("Gradient norm", [line(series.grad_norm, "norm", "accent")])),
    chart(picker, [line(series[chosen], "value", "accent")]),
  ];
}

export function overview(status, query) {
  const { state, hosted, rollouts, series, diagnosis, evaluations } = status;
  if (!sum(rollouts)) return empty(status.run && state !== "running" ? "This run has no rollouts." : "No rollouts yet. This page fills in as the run goes on.");
  if (hosted) return recorded(status);
  const hasCurves = Object.keys(series).length > 0;
  return [
    (hasCurves || !evaluations.length) && training(status),
    evaluations.map(evaluation).reverse(),
    !hasCurves && evaluations.length > 0 && h("section.stack", { key: "counts" }, h("h2", "The whole run"), tiles("counts", rolloutsTile(status))),
    diagnosis.map((finding) => h(".card.finding", { key: finding.name }, h("b.warm", `Diagnosis: ${words(finding.name)}`),
      h("p", `${finding.evidence}.`), h("p.dim", `Try: ${finding.advice}.`))),
    hasCurves && curves(status, query),
  ];
}
