// The page of one rollout, and that of its group.

import { conversation, summary } from "./conversation.js";
import { h } from "./dom.js";
import { asText, counted, empty, joined, link, number, pager, signed, taskText, title } from "./elements.js";
import { withImages } from "./images.js";
import { badges, rewardText } from "./outcomes.js";
import { scoreForm } from "./review.js";
import { waterfall } from "./spans.js";

const VERDICTS = { 1: "won against", 0.5: "tied with", 0: "lost to" };

// What its reward is made of.
function earnings(it) {
  const parts = Object.entries(it.parts).map(([name, value]) => [h("bdi", name), ` ${number(value)}`]);
  const isSum = it.step_rewards != null || Object.keys(it.agent_rewards).length > 0;
  const verdicts = Object.entries(it.verdicts).map(([id, score]) => [`${VERDICTS[score]} `, link("rollout", { id }, h("code", id.slice(0, 8)))]);
  const lines = [
    parts.length > 0 && ["Its parts, before their weights: ", joined(parts, ", ")],
    !parts.length && isSum && it.outcome != null && `The agent returned ${number(it.outcome)}.`,
    it.step_rewards != null && ["Its steps earned ", signed(it.step_rewards), " in all."],
    it.human_score != null && `A person scored it ${it.human_score}.`,
    verdicts.length > 0 && ["Before the judge it ", joined(verdicts, ", and ")],
    it.verdict && !it.failure && `A reward of ${it.success_reward} or more counts as right (success_reward).`,
  ].filter(Boolean).map((text) => h("p.dim", text));
  return lines.length + it.feedback.length > 0 && h(".card.stack", { key: "reward" }, h("h2", "Reward"), lines, it.feedback.map((text) => h("pre", asText(text))));
}

export function rollout(it) {
  const { mode, step, group, is_recorded: isRecorded } = it, hasTokens = it.messages.some((each) => each.call?.logprobs.length);
  const retries = it.attempts.slice(0, -1).map((attempt, n) => h("details", h("summary.warm", `Attempt ${n + 1} ${attempt.status}`), h("pre", attempt.error)));
  const key = joined([it.trained && "Marked text is in the loss.", hasTokens && "A strong square is an unlikely token."], " ");
  return [
    title([isRecorded ? "Conversation " : "Rollout ", h("code", it.id)], taskText(it)),
    h(".line", { key: "outcome" }, badges(it), h("span", "reward ", rewardText(it, "b")),
      !isRecorded && link("group", { mode, step, group }, `step ${step}, ${mode} group ${group}`)),
    h(".columns.halves", { key: "rollout" },
      h(".card.stack", h(".line", h("h2", "Conversation"), h("span.dim", key)), conversation(it),
        it.dropped === "awaiting_review" && !it.failure && scoreForm(it)),
      h(".stack", earnings(it), h(".card", { key: "spans" }, h("h2", "Spans"), waterfall(it.spans), retries),
        !isRecorded && h(".card", { key: "task" }, h("h2", "Task"), h("pre", withImages(asText(it.task, 2)))))),
  ];
}

export function group({ members, paging }, query) {
  if (!members.length) return empty("There is no such group.");
  return [
    title(`Step ${members[0].step}, group ${members[0].group}: ${counted(paging.total, "rollout")}`, taskText(members[0])),
    h(".columns.members", { key: "members" }, members.map((each) => summary(each, each.id.slice(0, 8)))),
    pager("group", query, paging),
  ];
}
