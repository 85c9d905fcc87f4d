// The views of rollouts, prompts and reviews.

import { api } from "./api.js";
import { conversation, summary, waterfall } from "./conversation.js";
import { address, badge, count, empty, fate, h, link, number, signed, table, taskText, title, words } from "./elements.js";

const groupOf = ({ mode, step, group }) => ({ mode, step, group });

export function rollouts({ rows, more }, query) {
  const choice = (name, values) => h("select", { name, label: name, onchange: (event) => event.target.form.requestSubmit() },
    h("option", { value: "" }, `any ${name}`), values.map((value) => h("option", { selected: query[name] === value }, value)));
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = address("rollouts", Object.fromEntries(new FormData(event.target)));
  };
  const row = (each) => h("tr",
    h("td", link("rollout", { id: each.id }, h("code", { style: { whiteSpace: "nowrap" } }, each.id.slice(0, 8)))),
    h("td", each.step), h("td", link("group", groupOf(each), `${each.mode} ${each.group}`)), h("td.task", taskText(each.task)),
    h("td", number(each.reward)), h("td", signed(each.advantage)), h("td", fate(each)));
  return [
    title("Rollouts", "Newest first."),
    h("form.line", { onsubmit },
      h("input.wide", { name: "text", type: "search", label: "Search", placeholder: "Search the tasks", value: query.text ?? "" }),
      h("input", { name: "step", type: "number", min: 0, label: "Step", placeholder: "step", value: query.step ?? "", style: { width: "90px" } }),
      choice("mode", ["train", "val", "eval"]), choice("status", ["queued", "running", "succeeded", "failed", "cancelled"]),
      h("input", { name: "dropped", label: "Dropped", placeholder: "reason dropped", value: query.dropped ?? "" }),
      h("button.primary", "Search")),
    rows.length ? table(["Rollout", "Step", "Group", "Task", "Reward", "Advantage", "Outcome"], rows.map(row)) : empty("No rollout fits."),
    h(".line", query.after && link("rollouts", { ...query, after: "" }, "← Newest"), more && link("rollouts", { ...query, after: rows.at(-1).id }, "Older →")),
  ];
}

export function rollout(it) {
  const retries = it.attempts.slice(0, -1).map((attempt, n) => h("details", h("summary.warm", `Attempt ${n + 1} ${attempt.status}`), h("pre", attempt.error)));
  return [
    title(`Rollout ${it.id.slice(0, 8)}`, taskText(it.task)),
    h(".line", fate(it), h("span", "reward ", h("b", number(it.reward))),
      Object.entries(it.parts).map(([name, value]) => badge(`${name} ${number(value)}`, "dim")),
      link("group", groupOf(it), `step ${it.step}, ${it.mode} group ${it.group}`)),
    h(".columns.halves",
      h(".card.stack", h(".line", h("h2", "Conversation"), h("span.dim", "Marked text is in the loss. A strong square is an unlikely token.")), conversation(it)),
      h(".stack", h(".card", h("h2", "Spans"), waterfall(it.spans), retries), h(".card", h("h2", "Task"), h("pre", JSON.stringify(it.task, null, 2))))),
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

export function compare({ steps, tasks, chosen, pair }) {
  if (!tasks.length) return empty("This view needs two validations: train with --val.");
  const change = (task) => task.before == null || task.after == null ? null : task.after - task.before;
  const [better, worse] = [1, -1].map((sign) => tasks.filter((task) => sign * change(task) > 0).length);
  const row = (task) => h(task.group === chosen ? "tr.chosen" : "tr",
    h("td.task", link("compare", { group: task.group }, taskText(task.task))),
    h("td", number(task.before)), h("td", number(task.after)), h("td", signed(change(task))));
  return [
    title("Before and after", `Of ${tasks.length} held-out tasks, ${better} got better and ${worse} got worse.`),
    h(".columns.halves", summary(pair[0], `Before, at step ${steps[0]}`), summary(pair[1], `After, at step ${steps[1]}`)),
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
  agent_error: "The agent raised an error in every attempt.",
  timeout: "Every attempt ran out of time.",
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
    h("td", { style: { width: "30%" } }, h("span.track.accent", h("i", { style: { width: `${(100 * n) / sum}%` } }))),
    h("td.prose.dim", REASONS[reason] ?? "Open one to read its error."));
  return [title("Dropped rollouts", `${count(sum)} of ${count(total)} were not trained on.`), table(["Reason", "Rollouts", "Share", "Meaning"], entries.map(row))];
}

export function reviews({ waiting, rollouts: queue }) {
  if (!waiting) return empty("No rollout waits for a score. A reward part with `use: human` asks for them.");
  function card(each) {
    const said = h("span", { role: "status" });
    async function onsubmit(event) {
      event.preventDefault();
      try {
        await api("../reviews", { rollout: each.id, score: event.target.score.valueAsNumber });
        dispatchEvent(new Event("changed"));
      } catch (error) {
        said.replaceChildren(h("span.bad", error.message));
      }
    }
    const score = { name: "score", type: "number", min: 0, max: 1, step: "any", required: true, label: "Score", placeholder: "0 to 1", id: `score-${each.id}` };
    return h(".card.stack", h("h2", `Step ${each.step}, group ${each.group}`), conversation(each, true),
      h("form.line", { onsubmit }, h("input.wide", score), h("button.primary", "Score"), said));
  }
  return [title("Review", `${count(waiting)} waiting. A group trains once all its rollouts have a score.`), h(".columns.members", queue.map(card))];
}
