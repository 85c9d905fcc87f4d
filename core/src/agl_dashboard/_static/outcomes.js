// How a rollout ended, and what it earned.

import { h } from "./dom.js";
import { badge, joined, number, signed, words } from "./elements.js";

// The store's "succeeded" means only that the agent came to its end.
export const STATUSES = { queued: "queued", running: "under way", succeeded: "finished", failed: "failed", cancelled: "cancelled" };
export const RECORDED_STATUSES = { running: "waits for its reward", succeeded: "rewarded" };
const VERDICT_TONES = { right: "good", partly_right: "warm", wrong: "bad" };

export function outcome({ status, failure, verdict, is_recorded: isRecorded }) {
  if (failure) return badge(words(failure), "bad");
  if (verdict) return badge(words(verdict), VERDICT_TONES[verdict]);
  return badge((isRecorded && RECORDED_STATUSES[status]) || STATUSES[status], "dim");
}

// What training made of it, unless its outcome says that already.
export function fate({ trained, dropped, failure }) {
  if (trained) return badge("trained", "accent");
  return dropped && dropped !== failure && badge(words(dropped), "dim");
}

export const badges = (rollout) => joined([outcome(rollout), fate(rollout)], " ");

// Two agents' own rewards may cancel in the return.
export const agentRewards = (rewards) => joined(Object.entries(rewards).map(([name, value]) => [h("bdi", name), " ", signed(value)]), ", ");

export function rewardText({ reward, agent_rewards: own }, tag = "span") {
  return [h(tag, number(reward)), Object.keys(own).length > 0 && [" (", agentRewards(own), ")"]];
}

export function advantageText({ advantages }) {
  const [least, most] = advantages ?? [];
  return [signed(least), number(least) !== number(most) && [" to ", signed(most)]];
}
