// The curves, and what the diagnosis makes of them.

import { address, count, empty, h, number, signed, words } from "./elements.js";

let loading;
const plotly = () => loading ??= new Promise((onload, onerror) =>
  document.head.append(h("script", { src: "plotly.js", onload, onerror })));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function line(series, name, tone, more = {}) {
  const mode = series?.x.length > 60 ? "lines" : "lines+markers";
  return series && { ...series, name, mode, marker: { size: 4 }, line: { color: colour(tone), width: 2 }, ...more };
}

function band(low, high, name, opacity) {
  const edge = { mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const fill = { name, fill: "tonexty", fillcolor: `${colour("accent")}${opacity}` };
  return low ? [{ ...low, ...edge, showlegend: false }, { ...high, ...edge, ...fill }] : [];
}

function chart(heading, traces, draws, tall = false) {
  traces = traces.filter(Boolean);
  if (!traces.length) return null;
  const plot = h(tall ? ".chart.tall" : ".chart");
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true };
  const steps = Math.max(...traces.map((trace) => trace.x.at(-1)));
  const layout = {
    margin: { l: 40, r: 8, t: 6, b: 24 }, paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("dim"), size: 12, family: "system-ui, sans-serif" }, hovermode: "x unified", hoverlabel: { bgcolor: colour("card") },
    showlegend: tall || traces.length > 1, legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" },
    xaxis: { ...axis, title: tall ? { text: "step" } : undefined, dtick: steps < 8 ? 1 : undefined }, yaxis: axis,
  };
  draws.push(() => plot.isConnected && Plotly.newPlot(plot, traces, layout, { displayModeBar: false, responsive: true }));
  return h(".card", typeof heading === "string" ? h("h2", heading) : heading, plot);
}

const tile = (label, value, note) => h(".card", h("p.dim", label), h("b", value), h("p.dim", note));

export async function overview({ step, series, diagnosis, rollouts }, query, whenShown) {
  const total = Object.values(rollouts).reduce((sum, each) => sum + each, 0);
  if (!total) return empty("No rollouts yet. This page fills in as the run goes on.");
  const { reward, val_reward: val } = series, draws = [];
  // The chart library is slow to load, and the figures and the diagnosis need not wait for it.
  whenShown(() => plotly().then(() => Promise.all(draws.map((draw) => draw()))));
  const errors = series.val_error && { error_y: { array: series.val_error.y.map((y) => 1.96 * y), thickness: 1 } };
  const names = Object.keys(series).sort();
  const chosen = query.metric in series ? query.metric : ["best_reward", "loss", names[0]].find((name) => name in series);
  const onchange = (event) => location.hash = address("overview", { metric: event.target.value });
  const picker = h("select", { onchange, label: "Metric" }, names.map((name) => h("option", { selected: name === chosen }, name)));
  const running = (rollouts.running ?? 0) + (rollouts.queued ?? 0);
  return [
    h(".columns.tiles",
      tile("Step", count(step), running ? `${count(running)} rollouts under way` : "no rollout under way"),
      tile("Training reward", number(reward?.y.at(-1)), reward && `${number(reward.y[0])} at step ${reward.x[0]}`),
      tile("Validation", number(val?.y.at(-1)), val?.y.length > 1 && [signed(val.y.at(-1) - val.y[0]), ` since step ${val.x[0]}`]),
      tile("Rollouts", count(total), `${count(rollouts.failed ?? 0)} failed`)),
    diagnosis.map((finding) => h(".card.finding", h("b.warm", `Diagnosis: ${words(finding.name)}`),
      h("p", `${finding.evidence}.`), h("p.dim", `Try: ${finding.advice}.`))),
    h(".columns.halves",
      chart("Reward", [line(reward, "training", "accent"), line(val, "validation, with its 95% interval", "good", errors)], draws, true),
      chart("Distribution of the training reward", [
        ...band(series.reward_p10, series.reward_p90, "10th to 90th percentile", "1c"),
        ...band(series.reward_p25, series.reward_p75, "25th to 75th", "40"), line(series.reward_p50, "median", "accent")], draws, true)),
    h(".columns",
      chart("Entropy, nats a token", [line(series.entropy, "entropy", "accent")], draws),
      chart("KL, nats a token", [line(series.step_kl, "of one step", "accent"), line(series.kl, "from the start", "warm")], draws),
      chart("Gradient norm", [line(series.grad_norm, "norm", "accent")], draws)),
    chart(h(".line", h("h2", "Any metric"), picker), [line(series[chosen], "value", "accent")], draws),
  ];
}
