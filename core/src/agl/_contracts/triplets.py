"""Turns an attempt's spans into triplets."""

import dataclasses
import zlib
from array import array
from collections import defaultdict
from collections.abc import Sequence

from agl._contracts.deltas import expanded
from agl._contracts.images import image_urls, load_images, load_span_images
from agl._contracts.rollouts import Rollout
from agl._contracts.store import StoreReader
from agl._contracts.trajectories import Span, Trajectory, Triplet


async def read_trajectory(
    store: StoreReader, rollout: Rollout, *, with_images: bool = True
) -> Trajectory:
    """With `with_images=False`, each image is a reference in place of its data URL."""
    spans = await store.spans(rollout.attempt_id) if rollout.attempt_id else []
    if with_images:
        rollout = dataclasses.replace(rollout, task=await load_images(store, rollout.task))
        spans = await load_span_images(store, spans)
    return to_trajectory(rollout, expanded(spans))


def to_trajectory(rollout: Rollout, spans: Sequence[Span]) -> Trajectory:
    rollout, calls = rollout.blended(), sorted(delivered(spans), key=_end)
    agent_spans = [span for span in spans if span.kind == "agent"]
    parents = {span.id: span.parent_id for span in spans}
    agents = {call.id: _agent_of(call, agent_spans, parents) for call in calls}
    steps, by_agent, agent_steps, unplaced = _emitted(spans, calls, agents)
    if not rollout.stored_earnings and (steps or by_agent or unplaced):
        # Store formats 1 and 2 kept these in spans alone.
        emitted = {"step_rewards": [*steps.values(), *unplaced.values()], "agent_rewards": by_agent}
        earned = dataclasses.replace(rollout.earnings, **emitted)
        rollout = dataclasses.replace(rollout, stored_earnings=earned)
    calls = [dataclasses.replace(call, agent=agents[call.id]) for call in calls]
    trajectory = Trajectory(rollout, [], spans=list(spans), calls=calls, unplaced=unplaced)
    for id, value in (*steps.items(), *agent_steps.items()):
        trajectory.call_rewards[id] = trajectory.call_rewards.get(id, 0.0) + value
    earlier = _PrefixIndex(trajectory.triplets)
    for call in calls:
        fields = call.model_call
        if fields["token_error"]:
            trajectory.token_errors.append(fields["token_error"])
            continue
        follows_a_reply = any(message["role"] == "assistant" for message in fields["messages"])
        continues, images = None, image_urls(fields["messages"])
        if follows_a_reply and trajectory.triplets:
            continues = earlier.has_prefix_of(fields["prompt_ids"], images)
        agent_reward = by_agent.get(call.agent or "", 0.0)
        step_reward = steps.get(call.id, 0.0) + agent_reward
        trajectory.triplets.extend(
            Triplet(
                prompt_ids=fields["prompt_ids"],
                response_ids=choice["token_ids"],
                reward=None if rollout.reward is None else rollout.reward + step_reward,
                logprobs=choice["logprobs"],
                rollout_id=rollout.id,
                agent=agents[call.id],
                policy_version=fields["policy_version"],
                step_reward=step_reward,
                temperature=1.0 if fields["temperature"] is None else fields["temperature"],
                schema=fields["schema"],
                truncated=choice["finish_reason"] == "length",
                continues=continues,
                call_id=call.id,
                policy=fields.get("policy", ""),
                agent_reward=agent_reward,
                images=images,
                agent_step_reward=agent_steps.get(call.id, 0.0),
            )
            for choice in fields["choices"]
        )
    return trajectory


def delivered(spans: Sequence[Span]) -> list[Span]:
    """The calls whose reply the agent received."""
    lost = {span.attributes["call"] for span in spans if span.kind == "undelivered"}
    calls = [span for span in spans if span.kind == "model" and span.id not in lost]
    if relayed := {span.attributes["call"]: span for span in spans if span.kind == "relay"}:
        # The runner's relay knows which replies arrived, and shares a clock with the rewards.
        return [
            dataclasses.replace(call, start=relayed[call.id].start, end=relayed[call.id].end)
            for call in calls
            if call.id in relayed
        ]
    return calls


def _end(span: Span) -> float:
    return span.end


class _PrefixIndex:
    """Finds whether a prompt extends any of a growing list of calls, in one pass over it."""

    def __init__(self, triplets: list[Triplet]) -> None:
        self._triplets = triplets
        self._indexed = 0
        self._by_length: dict[int, dict[int, Triplet]] = defaultdict(dict)

    def has_prefix_of(self, prompt_ids: list[int], images: list[str]) -> bool:
        if _extends(prompt_ids, images, self._triplets[-1]):
            return True
        for each in self._triplets[self._indexed :]:
            tokens = array("q", each.prompt_ids + each.response_ids)
            self._by_length[len(tokens)][zlib.crc32(tokens)] = each
        self._indexed = len(self._triplets)
        prompt, checksum, start = array("q", prompt_ids), 0, 0
        for end in sorted(length for length in self._by_length if length <= len(prompt)):
            checksum, start = zlib.crc32(prompt[start:end], checksum), end
            found = self._by_length[end].get(checksum)
            if found and _extends(prompt_ids, images, found):
                return True
        return False


def _extends(prompt_ids: list[int], images: list[str], earlier: Triplet) -> bool:
    seen = earlier.prompt_ids + earlier.response_ids
    return prompt_ids[: len(seen)] == seen and images[: len(earlier.images)] == earlier.images


def _agent_of(
    call: Span, agent_spans: Sequence[Span], parents: dict[str, str | None]
) -> str | None:
    """A bare HTTP client sends no agent name: use the enclosing agent span, if there is one."""
    if call.agent or call.parent_id:
        return call.agent
    around = [span for span in agent_spans if span.start <= call.start and call.end <= span.end]
    outer: set[str] = set()
    for above in (span.parent_id for span in around):
        while above and above not in outer:  # a tool's span often lies between two agents'
            outer.add(above)
            above = parents.get(above)
    innermost = {span.agent for span in around if span.id not in outer}
    return innermost.pop() if len(innermost) == 1 else None


def _emitted(
    spans: Sequence[Span], calls: Sequence[Span], agents: dict[str, str | None]
) -> tuple[dict[str, float], dict[str, float], dict[str, float], dict[str | None, float]]:
    """Sums of rewards: unnamed by call, named by agent, named by call, and the unplaced."""
    steps: dict[str, float] = defaultdict(float)
    by_agent: dict[str, float] = defaultdict(float)
    agent_steps: dict[str, float] = defaultdict(float)
    unplaced: dict[str | None, float] = defaultdict(float)
    root = next((span for span in spans if span.kind == "rollout"), None)
    rewards = [s for s in spans if s.kind == "reward" and s.attributes["value"] is not None]
    rewards.sort(key=_end)
    unnamed = [reward for reward in rewards if not reward.attributes["agent"]]
    if unnamed and root and root.attributes.get("returned_none"):
        rewards.remove(unnamed[-1])  # it became the rollout's own reward
    for reward in rewards:
        named, value = reward.attributes["agent"] or None, reward.attributes["value"]
        if named and named in agents.values():
            by_agent[named] += value
            if own := [c for c in calls if agents[c.id] == named and c.end <= reward.end]:
                agent_steps[own[-1].id] += value
        elif not named and (before := [call for call in calls if call.end <= reward.end]):
            # Branches may run side by side, so a call from the reward's own scope comes first.
            same_agent = [c for c in before if reward.agent and agents[c.id] == reward.agent]
            nested = root is None or reward.parent_id != root.id
            same_span = [c for c in before if nested and c.parent_id == reward.parent_id]
            steps[(same_span or same_agent or before)[-1].id] += value
        else:
            unplaced[named] += value
    return steps, dict(by_agent), agent_steps, dict(unplaced)
