// The curves of one run or of several, and what the diagnosis makes of them.

import { chart, zoomNote } from "./chart.js";
import { h } from "./dom.js";
import { badge, changeText, count, empty, link, number, select, table, title, words } from "./elements.js";
import { amend } from "./place.js";

const TONES = ["accent", "good", "warm", "bad", "teal", "dim"];
const line = (series, name, tone) => series && { ...series, name, tone };
const band = (low, high, name) => low && { x: low.x, y: [], low: low.y, high: high.y, name, tone: "accent", band: true };
const tile = (label, value, note) => h(".card", h("p.dim", label), h("b", value), h("p.dim", note));

function withInterval(validation, errors) {
  const edge = (sign) => validation.y.map((y, n) => y + sign * 1.96 * (errors?.y[n] ?? 0));
  return validation && { ...validation, low: edge(-1), high: edge(1) };
}

function metricPicker(names, query, usual) {
  const chosen = [query.metric, ...usual, names[0]].find((name) => names.includes(name));
  const picker = select("Metric", chosen, names.toSorted().map((name) => [name, name]), (metric) => amend({ metric }));
  return [chosen, h(".line", h("h2", "Any metric"), picker)];
}

function scored({ scored, tasks, failed, unfinished }) {
  return `${count(scored)} of ${count(tasks)} tasks scored, ${count(failed)} failed${unfinished ? `, ${count(unfinished)} unfinished` : ""}`;
}

function evaluationTiles({ model, baseline, data, state, score, baseline_score, change }, evaluation) {
  return h(".stack", { key: `evaluation-${evaluation}` },
    h(".line", h("h2", ["Evaluation", model && ` of ${model}`, data && ` on ${data}`]), badge(state, "dim")),
    h(".columns.tiles",
      tile("Score", number(score.mean_reward), scored(score)),
      baseline_score && tile(["Baseline", baseline && `: ${baseline}`], number(baseline_score.mean_reward), scored(baseline_score)),
      change && h(".card", h("p.dim", "Change"), h("p", changeText(change)), link("compare", { evaluation }, "Fixed and broken tasks"))));
}

export function overview({ state, since, error, step, series, diagnosis, rollouts, validation: validations, after, change, evaluations }, query) {
  const total = Object.values(rollouts).reduce((sum, each) => sum + each, 0);
  const stateTile = tile("State", state, [since && `since ${new Date(since).toLocaleString()}`, error && `: ${error}`]);
  if (!total) return empty(error ? `No rollouts. The run stopped: ${error}` : "No rollouts yet. This page fills in as the run goes on.");
  const { reward } = series, running = rollouts.running + rollouts.queued;
  const counted = tile("Rollouts", count(total), `${count(running)} under way, ${count(rollouts.failed)} failed`);
  const evaluated = evaluations.map(evaluationTiles).reverse();
  if (evaluations.length && !Object.keys(series).length) return [evaluated, h(".columns.tiles", { key: "tiles" }, counted, stateTile)];
  const [chosen, picker] = metricPicker(Object.keys(series), query, ["best_reward", "loss"]);
  const validation = withInterval(series.val_reward, series.val_error);
  return [
    h(".columns.tiles", { key: "tiles" },
      tile("Step", count(step)),
      tile("Training reward", number(reward?.y.at(-1)), reward && `${number(reward.y[0])} at step ${reward.x[0]}`),
      tile("Validation", number(after?.mean_reward), change ? [changeText(change), ` since step ${validations[0].step}`] : after && scored(after)),
      counted, stateTile),
    evaluated,
    diagnosis.map((finding) => h(".card.finding", { key: finding.name }, h("b.warm", `Diagnosis: ${words(finding.name)}`),
      h("p", `${finding.evidence}.`), h("p.dim", `Try: ${finding.advice}.`))),
    zoomNote(query),
    h(".columns.halves",
      chart("Reward", [line(reward, "training", "accent"), line(validation, "validation, with its 95% interval", "good")], true),
      chart("Distribution of the training reward", [
        band(series.reward_p10, series.reward_p90, "10th to 90th percentile"),
        band(series.reward_p25, series.reward_p75, "25th to 75th"), line(series.reward_p50, "median", "accent")], true)),
    h(".columns",
      chart("Entropy, nats a token", [line(series.entropy, "entropy", "accent")]),
      chart("KL, nats a token", [line(series.step_kl, "of one step", "accent"), line(series.kl, "from the start", "warm")]),
      chart("Gradient norm", [line(series.grad_norm, "norm", "accent")])),
    chart(picker, [line(series[chosen], "value", "accent")]),
  ];
}

export function runs({ series, settings, runs: names }, query) {
  const keys = Object.keys(series);
  const lines = (metric) => keys.map((key, n) => line(series[key][metric], names[key], TONES[n]));
  const [chosen, picker] = metricPicker([...new Set(keys.flatMap((key) => Object.keys(series[key])))], query, ["entropy"]);
  const toggle = (key) => amend({ with: (keys.includes(key) ? keys.filter((each) => each !== key) : [key, ...keys]).join(" ") });
  const button = ([key, name]) => h("button", { key, "aria-pressed": String(keys.includes(key)), onclick: () => toggle(key) }, name);
  const row = ([name, values]) => h("tr", h("td", h("code", name)), values.map((value) => h("td.prose", JSON.stringify(value))));
  const rows = Object.entries(settings).map(row);
  return [
    title("Runs", "Up to six at once."),
    h(".line", Object.entries(names).sort((a, b) => a[1].localeCompare(b[1])).map(button)),
    zoomNote(query),
    h(".columns.halves", chart("Training reward", lines("reward"), true), chart("Validation", lines("val_reward"), true)),
    chart(picker, lines(chosen)),
    rows.length ? table(["Setting that differs", ...keys.map((key) => names[key])], rows) : empty("Their settings are the same."),
  ];
}
