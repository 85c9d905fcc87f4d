// The table of a run's rollouts, and its filters.

import { h } from "./dom.js";
import { count, empty, link, pager, table, taskText, title, words } from "./elements.js";
import { DECIMAL, parseDecimal, select } from "./fields.js";
import { advantageText, badges, RECORDED_STATUSES, rewardText, STATUSES } from "./outcomes.js";
import { amend } from "./place.js";

const set = (name) => (value) => amend({ [name]: value, page: "" });

function numberField(query, name, label, fits = Number.isFinite) {
  function oninput({ target }) {
    const typed = target.value.trim(), value = parseDecimal(typed);
    target.setCustomValidity(!typed || fits(value) ? "" : "This is no number that the filter can take.");
    set(name)(typed && fits(value) ? value : "");
  }
  return h("input.narrow", { ...DECIMAL, id: name, label, placeholder: label, value: query[name] ?? "", oninput });
}

function anyOf(query, name, label, options) {
  const chosen = query[name]?.replaceAll(" ", "_"), all = { ...(chosen && { [chosen]: words(chosen) }), ...options };
  return Object.keys(all).length > 0 && select(label, chosen, [["", `any ${label.toLowerCase()}`], ...Object.entries(all)], set(name));
}

function filters({ dropped, failures, now }, query) {
  const reasons = (counts) => Object.fromEntries(Object.keys(counts).sort().map((reason) => [reason, words(reason)]));
  const isStep = (value) => Number.isInteger(value) && value >= 0 && value < 1e9, hosted = now?.is_hosted;
  const label = hosted ? "Search what was said, or give a reply's id" : "Search by a task's words, an id or a reason";
  return h(".line", { key: "filters" },
    h("input.search", { id: "text", type: "search", label, placeholder: label, value: query.text ?? "", oninput: ({ target }) => set("text")(target.value) }),
    !hosted && numberField(query, "step", "Step", isStep),
    numberField(query, "least", "Reward from"), numberField(query, "most", "Reward to"),
    !hosted && [
      anyOf(query, "mode", "Mode", { train: "train", val: "val", eval: "eval" }),
      anyOf(query, "answer", "Answer", { right: "right", wrong: "not right" })],
    anyOf(query, "status", "Status", hosted ? RECORDED_STATUSES : STATUSES),
    anyOf(query, "failure", "Failure", reasons(failures)), anyOf(query, "dropped", "Reason dropped", reasons(dropped)),
    select("Order", query.order, [["", "newest first"], ["highest", "highest reward"], ["lowest", "lowest reward"]], set("order")));
}

export function rollouts(data, query) {
  const { rows, paging } = data, hosted = data.now?.is_hosted;
  const row = ({ id, mode, step, group }, n) => h("tr", { key: id },
    h("td", link("rollout", { id }, h("code", id.slice(0, 8)))),
    !hosted && [h("td", step), h("td", link("group", { mode, step, group }, `${mode} ${group}`))],
    h("td.task", taskText(rows[n])), h("td.reward", rewardText(rows[n])), !hosted && h("td", advantageText(rows[n])), h("td", badges(rows[n])));
  const headings = hosted ? ["Conversation", "First words", "Reward", "Outcome"] : ["Rollout", "Step", "Group", "Task", "Reward", "Advantage", "Outcome"];
  return [
    title(hosted ? "Conversations" : "Rollouts", `${count(paging.total)} found.`),
    filters(data, query),
    rows.length ? table(headings, rows.map(row)) : empty("No rollout fits."),
    pager("rollouts", query, paging),
  ];
}
