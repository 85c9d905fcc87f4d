// The rollouts that were left out, and those that failed, by reason.

import { h } from "./dom.js";
import { count, counted, empty, link, sum, table, title, words } from "./elements.js";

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
  interrupted: "The run stopped before it ended, or before its step was saved.",
  stale: "It took more than max_staleness steps.",
  unused: "It was sampled ahead, and the run ended.",
  unpaired: "DPO found it no partner with another reward.",
  not_best: "SFT imitates only the best of a group.",
};

function byReason(heading, filter, counts) {
  const row = ([reason, total]) => h("tr", { key: reason },
    h("td", link("rollouts", { [filter]: reason }, words(reason))), h("td", count(total)),
    h("td.share", h("span.track.accent", h("i", { style: { width: `${(100 * total) / sum(counts)}%` } }))),
    h("td.prose.dim", REASONS[reason] ?? "Open one to read its error."));
  return sum(counts) > 0 && table([heading, "Rollouts", "Share", "Meaning"], Object.entries(counts).map(row));
}

export function dropped({ rollouts, dropped: left, failures }) {
  if (!sum(left) && !sum(failures)) return empty("No rollout was dropped, and none failed.");
  const whole = counted(sum(rollouts), "rollout");
  return [
    title("Dropped rollouts", `${count(sum(left))} of ${whole} dropped, and ${count(sum(failures))} failed.`),
    byReason("Dropped for", "dropped", left),
    byReason("Failed with", "failure", failures),
    sum(failures) > 0 && h("p.dim", "A failure that the policy caused still counts against it, in a score and in training."),
  ];
}
