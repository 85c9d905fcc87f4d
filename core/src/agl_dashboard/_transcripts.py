"""One rollout as JSON: its row in a table, its conversation, and its spans."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from agl.plugin import Message, Rollout, RunState, Span, Trajectory, lessons

Json = dict[str, Any]
_MOST_TOKENS = 512
_OPENING_CHARACTERS = 500
_SPAN_FIELDS = ("id", "name", "kind", "start", "end", "parent_id", "agent", "error")


def row(rollout: Rollout, now: RunState) -> Json:
    names = ("id", "mode", "step", "group", "task", "trained")
    given = _advantages(rollout).values()
    return {name: getattr(rollout, name) for name in names} | {
        **now.result_of(rollout)._asdict(),
        "is_recorded": rollout.is_from_use,
        "agent_rewards": rollout.earnings.agent_rewards,
        # The least and the most. A mean would hide two agents' opposite ones.
        "advantages": [min(given), max(given)] if given else None,
    }


def opening(trajectory: Trajectory) -> str:
    """The user's first words, which stand for a recorded conversation."""
    asked = (each for span in trajectory.spans for each in span.attributes.get("messages", ()))
    first = next((each for each in asked if each["role"] == "user"), {})
    return lessons.text_of(first)[:_OPENING_CHARACTERS]


def transcript(trajectory: Trajectory, now: RunState) -> Json:
    rollout, messages = trajectory.rollout, list(_messages(trajectory))
    asked: dict[str, Json] = {}
    for message in messages:  # a server may use one id again in a later turn
        asked |= {call["id"]: call for call in message["tool_calls"]}
        message["answers"] = message["tool_call_id"] and asked.get(message["tool_call_id"])
    given = rollout.earnings.human_scores
    return row(rollout, now) | {
        "opening": opening(trajectory) if rollout.is_from_use else None,
        "human_score": given[-1] if given else None,
        "earlier_scores": given[:-1],
        "messages": messages,
        "error": rollout.error,
    }


def details(trajectory: Trajectory, now: RunState) -> Json:
    """What the rollout's own page adds to its transcript."""
    rollout, spans = trajectory.rollout, sorted(trajectory.spans, key=lambda span: span.start)
    earned, rewards = rollout.earnings, [span for span in spans if span.kind == "reward"]
    return {
        "outcome": earned.outcome,
        "parts": earned.parts,
        "step_rewards": sum(earned.step_rewards) if earned.step_rewards else None,
        "success_reward": now.options_for(rollout).success_reward,
        "feedback": list(filter(None, (each.attributes.get("feedback") for each in rewards))),
        "verdicts": rollout.notes.get("verdicts", {}),
        "spans": list(map(_span, spans)),
    }


def _advantages(rollout: Rollout) -> dict[str, float]:
    return rollout.notes.get("advantages", {}) if rollout.trained else {}


def _messages(trajectory: Trajectory) -> Iterator[Json]:
    """The conversation, with each refused call between the replies that came before and after."""
    calls = trajectory.calls
    replies = {id(call.model_call["choices"][0]["message"]): n for n, call in enumerate(calls)}
    # One whose prompt was kept follows the last reply. Any other follows the next call's prompt.
    with_prompt, without = defaultdict[int, list[Json]](list), defaultdict[int, list[Json]](list)
    # An agent may repeat a refused call until it runs out of time.
    for (place, *_), (span, *repeats) in itertools.groupby(
        (each for each in trajectory.spans if each.kind == "refusal"),
        lambda span: (sum(call.end <= span.end for call in calls), span.error, span.attributes),
    ):
        refused = with_prompt if "messages" in span.attributes else without
        refused[place] += _refused(span, 1 + len(repeats))
    yield from with_prompt[0]
    offered: list[Json] = []
    for message in trajectory.conversation():
        if (number := replies.get(id(message))) is None:
            yield _message(message)
            continue
        yield from without[number]
        yield from _replies(calls[number], trajectory, offered)
        yield from with_prompt[number + 1]
        offered = calls[number].model_call["tools"]
    yield from without[len(calls)]


def _replies(call: Span, trajectory: Trajectory, offered_before: list[Json]) -> Iterator[Json]:
    fields, advantages = call.model_call, _advantages(trajectory.rollout)
    tools = None if fields["tools"] == offered_before else list(map(_function, fields["tools"]))
    for index, choice in enumerate(choices := fields["choices"]):
        # With no token ids, only the total over the choices is known.
        tokens = (len(choice["token_ids"]) or None) if choices[1:] else fields["completion_tokens"]
        about = {
            "agent": call.agent,
            "choice": [index + 1, len(choices)],
            "tools": None if index else tools,
            "reward": None if index else trajectory.call_rewards.get(call.id),
            "trained": call.id in advantages,
            "advantage": advantages.get(call.id),
            "tokens": tokens,
            "logprobs": choice["logprobs"][:_MOST_TOKENS],
            "more_logprobs": max(len(choice["logprobs"]) - _MOST_TOKENS, 0),
            "cut_off": choice["finish_reason"] == "length",
            "filtered": choice["finish_reason"] == "content_filter",
            "unparsed": choice.get("unparsed", False),
        }
        yield _message(choice["message"]) | {"call": about}


def _refused(span: Span, times: int) -> Iterator[Json]:
    """Of a prompt that was too long, the messages since the last reply were kept."""
    yield from map(_message, span.attributes.get("messages", ()))
    about = {name: span.attributes.get(name) for name in ("code", "earlier")} | {"times": times}
    yield _message({"role": span.agent, "content": span.error}) | {"refused_call": about}


def _message(message: Message) -> Json:
    content, refusal = message.get("content") or "", message.get("refusal")
    if isinstance(content, list):
        refusal = refusal or "\n".join(str(p["refusal"]) for p in content if p.get("refusal"))
        content = "\n".join(_part(part) for part in content if not part.get("refusal"))
    calls = message.get("tool_calls") or ()
    return {
        "role": message.get("role"),
        "name": message.get("name"),
        "content": content,
        "thought": message.get("reasoning_content"),
        "refusal": refusal or None,
        "tool_calls": [_function(call) | {"id": str(call.get("id") or "")} for call in calls],
        "tool_call_id": str(message.get("tool_call_id") or "") or None,
    }


def _function(tool_or_call: Json) -> Json:
    return tool_or_call.get("function") or {}


def _part(part: Json) -> str:
    """The page shows an image in the place of its reference or its data URL."""
    if part.get("type") != "image_url":
        return part.get("text") or f"[{part.get('type')}]" * ("text" not in part)
    given = part.get("image_url")
    url = str(given.get("url") if isinstance(given, dict) else given)
    return f"{url} " if url.startswith(("agl-image:", "data:image/")) else f"[image {url[:200]}]"


def _span(span: Span) -> Json:
    """The conversation shows what a call said."""
    shown = span.attributes
    if span.kind == "model":
        names = ("prompt_tokens", "completion_tokens", "policy_version", "temperature", "schema")
        shown = {name: shown[name] for name in names if shown.get(name) is not None}
    return {name: getattr(span, name) for name in _SPAN_FIELDS} | {"attributes": shown}
