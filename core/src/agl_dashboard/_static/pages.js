// The views of rollouts and prompts.

import { conversation, summary, waterfall } from "./conversation.js";
import { h } from "./dom.js";
import { badge, changeText, count, empty, fate, link, number, select, signed, table, taskText, title, words } from "./elements.js";
import { withImages } from "./images.js";
import { amend } from "./place.js";

const groupOf = ({ mode, step, group }) => ({ mode, step, group });

function filters(query) {
  const set = (name) => (value) => amend({ [name]: value, page: "" });
  const field = (name, label, more) => h("input", {
    id: name, label, placeholder: label, value: query[name] ?? "", ...more,
    oninput: ({ target }) => target.validity.valid && set(name)(target.value),
  });
  const anyOf = (name, values) => select(name, query[name], [["", `any ${name}`], ...values.map((each) => [each, each])], set(name));
  const narrow = { type: "number", style: { width: "130px" } };
  return h(".line", { key: "filters" },
    field("text", "Search the tasks", { type: "search", class: "wide" }),
    field("step", "Step", { ...narrow, min: 0, max: 999999999 }),
    field("least", "Reward from", { ...narrow, step: "any" }), field("most", "Reward to", { ...narrow, step: "any" }),
    field("dropped", "Reason dropped", { style: narrow.style }),
    anyOf("mode", ["train", "val", "eval"]), anyOf("status", ["queued", "running", "succeeded", "failed", "cancelled"]),
    select("Order", query.order, [["", "newest first"], ["highest", "highest reward"], ["lowest", "lowest reward"]], set("order")));
}

export function rollouts({ rows, total, size }, query) {
  const page = Number(query.page ?? 0);
  const row = (each) => h("tr", { key: each.id },
    h("td", link("rollout", { id: each.id }, h("code", each.id.slice(0, 8)))),
    h("td", each.step), h("td", link("group", groupOf(each), `${each.mode} ${each.group}`)), h("td.task", taskText(each.task)),
    h("td", number(each.reward)), h("td", signed(each.advantage)), h("td", fate(each)));
  return [
    title("Rollouts", `${count(total)} found.`),
    filters(query),
    rows.length ? table(["Rollout", "Step", "Group", "Task", "Reward", "Advantage", "Outcome"], rows.map(row)) : empty("No rollout fits."),
    h(".line", page > 0 && link("rollouts", { ...query, page: page - 1 || "" }, "← Previous"),
      (page + 1) * size < total && link("rollouts", { ...query, page: page + 1 }, "Next →")),
  ];
}

export function rollout(it) {
  const retries = it.attempts.slice(0, -1).map((attempt, n) => h("details", h("summary.warm", `Attempt ${n + 1} ${attempt.status}`), h("pre", attempt.error)));
  return [
    title(`Rollout ${it.id.slice(0, 8)}`, taskText(it.task)),
    h(".line", fate(it), h("span", "reward ", h("b", number(it.reward))),
      Object.entries(it.parts).map(([name, value]) => badge(`${name} ${number(value)}`, "dim")),
      it.human_score != null && badge(`human score ${it.human_score}`, "good"),
      link("group", groupOf(it), `step ${it.step}, ${it.mode} group ${it.group}`)),
    h(".columns.halves",
      h(".card.stack", h(".line", h("h2", "Conversation"), h("span.dim", "Marked text is in the loss. A strong square is an unlikely token.")), conversation(it)),
      h(".stack", h(".card", h("h2", "Spans"), waterfall(it.spans), retries), h(".card", h("h2", "Task"), h("pre", withImages(JSON.stringify(it.task, null, 2)))))),
  ];
}

export function group({ members }) {
  if (!members.length) return empty("There is no such group.");
  members.sort((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity));
  return [
    title(`Step ${members[0].step}, group ${members[0].group}`, taskText(members[0].task)),
    h(".columns.members", members.map((each) => summary(each, each.id.slice(0, 8)))),
  ];
}

export function compare({ before, after, change, labels, tasks, chosen, pair, fixed, broken }, query) {
  if (!tasks.length) return empty("This view needs two validations, or an evaluation with --baseline.");
  const [first, last] = labels;
  const row = (task) => h(task.group === chosen ? "tr.chosen" : "tr", { key: task.group },
    h("td.task", link("compare", { ...query, group: task.group }, taskText(task.task))),
    h("td", number(task.before)), h("td", number(task.after)), h("td", signed(task.change)));
  return [
    title("Before and after", [
      `From ${number(before.mean_reward)} to ${number(after.mean_reward)}`, change && [": ", changeText(change)],
      `. Of ${count(after.tasks)} held-out tasks, ${count(fixed)} were fixed and ${count(broken)} were broken.`]),
    h(".columns.halves", summary(pair[0], first), summary(pair[1], last)),
    table(["Task", "Before", "After", "Change"], tasks.map(row)),
  ];
}

export function prompts({ prompts: all }) {
  if (!all.length) return empty("This run tunes no prompt. --algorithm apo does.");
  const version = (name, { step, score, diff }) => h(".card.stack",
    h(".line", h("h2", `${name}, ${step ? `from step ${step}` : "at the start"}`), score != null && badge(`${number(score)} in the race`, "accent")),
    h("pre", diff.map(([tag, text]) => h(tag, text))));
  return [title("Prompts", "Each best prompt, against the one before it."), all.map(({ name, versions }) => versions.map((each) => version(name, each)).reverse())];
}

const REASONS = {
  equal_rewards: "Its whole group got the same reward, so nothing could be preferred.",
  group_too_small: "Fewer than two rollouts of its group had a reward.",
  agent_error: "The agent raised an error.",
  timeout: "It ran out of time.",
  context_length_exceeded: "The prompt outgrew the model's context.",
  call_limit_exceeded: "It used up max_calls.",
  no_calls: "No call reached the model.",
  no_matching_calls: "None of its calls was by a selected agent.",
  awaiting_review: "Its group waits for human scores.",
  reward_failed: "A part of the reward could not be worked out.",
  interrupted: "The run stopped before its step was saved.",
  stale: "It took more than max_staleness steps.",
  unused: "It was sampled ahead, and the run ended.",
  unpaired: "DPO found it no partner with another reward.",
  not_best: "SFT imitates only the best of a group.",
};

export function dropped({ reasons, total }) {
  const entries = Object.entries(reasons), sum = entries.reduce((sum, [, n]) => sum + n, 0);
  if (!sum) return empty("No rollout was dropped.");
  const row = ([reason, n]) => h("tr",
    h("td", link("rollouts", { dropped: reason }, words(reason))), h("td", count(n)),
    h("td.share", h("span.track.accent", h("i", { style: { width: `${(100 * n) / sum}%` } }))),
    h("td.prose.dim", REASONS[reason] ?? "Open one to read its error."));
  return [title("Dropped rollouts", `${count(sum)} of ${count(total)} rollouts were left out.`), table(["Reason", "Rollouts", "Share", "Meaning"], entries.map(row))];
}
