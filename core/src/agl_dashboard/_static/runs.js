// Several runs' curves together, their scores, and what differs in how they were started.

import { chart, line, metricPicker, swatch, TONES, zoomNote } from "./chart.js";
import { h } from "./dom.js";
import { asText, count, empty, link, number, stateBadge, table, title } from "./elements.js";
import { amend } from "./place.js";

function scores(shown, names) {
  const row = ({ key, state, step, after, evaluations }) => h("tr", { key },
    h("td.prose", link("overview", { run: key }, names[key])), h("td", stateBadge(state)), h("td", count(step)),
    h("td", number(after?.mean_reward)), h("td", number(evaluations.at(-1)?.score.mean_reward)));
  return table(["Run", "State", "Step", "Last validation", "Last evaluation"], shown.map(row));
}

function differing({ shown, differences, without_inputs: unknown, runs: names }) {
  const row = ([name, values]) => h("tr", h("td", h("code", name)), values.map((value) => h("td.prose", value == null ? "–" : asText(value))));
  const same = `They have the same settings${unknown.length ? "" : " and data, and agents of the same name"}.`;
  return shown.length > 1 && [
    differences.length ? table(["What differs", ...shown.map(({ key }) => names[key])], differences.map(row)) : empty(same),
    unknown.length > 0 && h("p.dim", `No agent or data is on record for ${unknown.map((key) => names[key]).join(", ")}.`),
  ];
}

export function runs(data, query) {
  const { shown, most, runs: names } = data, keys = shown.map((each) => each.key);
  const all = Object.keys(names).sort((a, b) => names[a].localeCompare(names[b]));
  // While there are colours for all, a run keeps its own whichever others are shown.
  const tone = (key) => TONES[(all.length <= TONES.length ? all : keys).indexOf(key)];
  const lines = (metric) => shown.map(({ key, series }) => line(series[metric], names[key], tone(key)));
  const [chosen, picker] = metricPicker([...new Set(shown.flatMap((each) => Object.keys(each.series)))], query, ["entropy"]);
  function button(key) {
    const isShown = keys.includes(key), others = keys.filter((each) => each !== key);
    const onclick = () => amend({ with: (isShown ? others : [...keys, key]).join(" ") });
    const disabled = keys.length === (isShown ? 1 : most);
    return h("button.choice", { key, "aria-pressed": String(isShown), onclick, disabled }, isShown && swatch(tone(key)), names[key]);
  }
  return [
    title("Runs", `${count(keys.length)} of ${count(all.length)} are shown${all.length > most ? `, and ${most} can be at once` : ""}.`),
    h(".line", { key: "runs" }, all.map(button)),
    scores(shown, names),
    chosen && [
      zoomNote(query),
      h(".columns.halves", { key: "curves" }, chart("Training reward", lines("reward"), true), chart("Validation", lines("val_reward"), true)),
      chart(picker, lines(chosen), true)],
    differing(data),
  ];
}
