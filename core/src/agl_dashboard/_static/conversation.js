// What was said in one rollout.

import { h } from "./dom.js";
import { asText, badge, count, counted, link, signed, words } from "./elements.js";
import { withImages } from "./images.js";
import { advantageText, badges, rewardText } from "./outcomes.js";

const written = (tool) => `${tool.name}(${asText(tool.arguments ?? "")})`;

// Shown with the first call, and whenever they change.
function offered(tools) {
  if (!tools.length) return h("p.dim.offered", "No tools are offered from here on.");
  return h("details.offered",
    h("summary.dim", `${counted(tools.length, "tool")} offered: ${tools.map((tool) => tool.name).join(", ")}`),
    h("pre.dim", asText(tools, 2)));
}

function aboutCall({ choice: [choice, choices], tokens, reward, trained, advantage, cut_off: cutOff, filtered, unparsed }) {
  return [
    choices > 1 && h("span", `choice ${choice} of ${choices}`), tokens != null && h("span", counted(tokens, "token")),
    reward != null && h("span", "reward ", signed(reward)),
    trained && [badge("trained", "accent"), h("span", "advantage ", signed(advantage))],
    cutOff && badge("cut off", "warm"), filtered && badge("filtered", "warm"), unparsed && badge("its tool call did not parse", "warm"),
  ];
}

function probabilities({ logprobs, more_logprobs: more }) {
  const token = (logprob) =>
    h("i", { title: `probability ${Math.exp(logprob).toFixed(3)}`, style: { opacity: 1 - 0.8 * Math.exp(logprob) } });
  return h(".tokens", logprobs.map(token), more > 0 && h("small.dim", `and ${count(more)} more`));
}

function refusedCall({ role, content, refused_call: { code, earlier, times } }) {
  return h(".message.refused", h(".line", role && h("b", role), badge(`call refused: ${words(code)}`, "bad"),
    times > 1 && h("span", `${count(times)} times`), earlier > 0 && h("span", `its prompt also held ${counted(earlier, "earlier message")}`)), h("pre", content));
}

function message(it) {
  if (it.refused_call) return refusedCall(it);
  const { role, name, content, thought, refusal, tool_calls: tools, tool_call_id: asker, answers, call } = it;
  const said = (text) => call?.trained ? h("mark", text) : withImages(text);
  return [
    call?.tools && offered(call.tools),
    h(`.message.${call ? "reply" : ""}.${call?.trained ? "trained" : ""}`,
      h(".line", h("b", call?.agent ?? role), name && h("bdi", asText(name)), call && aboutCall(call), refusal && badge("refusal", "warm"),
        asker && h("span.answers", "answers ", h("code", answers ? written(answers) : `a call that is not in this history, ${asker}`))),
      thought && h("details", h("summary.dim", "thinking"), h("pre.dim", thought)),
      content && h("pre", said(content)), refusal && h("pre", said(asText(refusal))),
      tools.map((tool) => h("pre.tool", { title: tool.id }, said(written(tool)))),
      !content && !refusal && !tools.length && h("p.dim", "Nothing."),
      call && probabilities(call)),
  ];
}

function failure(error, brief) {
  const [first, ...rest] = error.trimEnd().split("\n");
  return brief && rest.length ? h("details", h("summary.bad", h("code", first)), h("pre.bad", rest.join("\n"))) : h("pre.bad", error);
}

// When `brief`, a traceback is folded away, as is all but the last message before the first reply.
export function conversation({ messages, error, status }, brief = false) {
  const all = messages.map(message), first = messages.findIndex((each) => each.call || each.refused_call);
  const folded = brief ? all.splice(0, Math.max(0, first - 1)) : [];
  const isTold = messages.some((each) => each.refused_call && each.content === error);
  return h(".stack",
    folded.length > 0 && h("details", h("summary.dim", `${folded.length} earlier`), h(".stack", folded)),
    all.length ? all : h("p.dim", ["queued", "running"].includes(status) ? "No model call yet." : "No model call."),
    error && !isTold && failure(error, brief));
}

export function summary(rollout, heading) {
  return h(".card.stack", { key: rollout.id },
    h(".line", h("h2", link("rollout", { id: rollout.id }, heading)), badges(rollout)),
    h(".line", h("span", "reward ", rewardText(rollout, "b")), rollout.advantages && h("span", "advantage ", advantageText(rollout))),
    conversation(rollout, true));
}
