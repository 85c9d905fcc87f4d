"""Replies that someone else wrote, as tokens for SFT. An example is the calls of one chat."""

import json
import logging
from pathlib import Path
from statistics import fmean

from agl import UsageError
from agl.plugin import (
    ChatRequest,
    RequestError,
    Run,
    Trajectory,
    Triplet,
    are_equal,
    capabilities,
    reaches,
    read_run,
    return_of,
)
from agl_algorithm_rl._chat_tokens import encode_chat
from agl_algorithm_rl._chats import read_chat

logger = logging.getLogger("agl")


def from_chats(engine: capabilities.Renders, run: Run) -> list[list[Triplet]]:
    examples = []
    for number, row in enumerate(run.train_tasks, 1):
        chat = read_chat(row, number)
        try:
            calls = encode_chat(engine, chat, row.get("agent"), run.request_defaults)
        except (RequestError, LookupError, TypeError) as error:
            raise UsageError(f"training row {number} cannot be rendered: {error}") from None
        if calls[0].policy is None:
            raise UsageError(f"training row {number}: its `agent` matches none of the policies")
        examples.append(calls)
    return examples


async def teachers_rollouts(run: Run, folder: Path) -> list[Trajectory]:
    """Those that finished one of this run's training tasks, and recorded conversations."""
    wanted = {json.dumps(task, sort_keys=True) for task in run.train_tasks}
    found = [
        each
        for each in await read_run(folder)
        if return_of(each.rollout) is not None
        and (each.rollout.is_from_use or json.dumps(each.rollout.task, sort_keys=True) in wanted)
    ]
    if not found:
        raise UsageError(
            f"{folder} holds no rollout of a training task: make it with "
            f"`agl eval AGENT --data TRAIN --model TEACHER --run {folder}`"
        )
    return found


async def without_held_out(taught: list[Trajectory], run: Run) -> list[Trajectory]:
    """A recorded conversation has no task, so it is known by how it opens."""
    if not (run.validated_steps and any(each.rollout.is_from_use for each in taught)):
        return taught
    validated = run.validation_rollouts(run.validated_steps[0])
    openings = {_opening(each) async for each in validated if each.calls}
    # A system message may hold the date. It counts only if it is what tells the tasks apart.
    part = slice(1, None) if len({each[1:] for each in openings}) == len(openings) else slice(None)
    held_out = {each[part] for each in openings}
    kept = [
        each
        for each in taught
        if not (each.rollout.is_from_use and each.calls and _opening(each)[part] in held_out)
    ]
    if not kept:
        raise UsageError("every recorded conversation opens as a held-out task does: record others")
    if left_out := len(taught) - len(kept):
        logger.info("Leaving out %d recorded conversations of held-out tasks", left_out)
    return kept


def _opening(trajectory: Trajectory) -> tuple[str, str]:
    """The text of the first call's system messages, and that of its others."""
    texts: dict[bool, list[str]] = {True: [], False: []}
    for message in trajectory.calls[0].model_call["messages"]:
        content = message.get("content") or ""
        parts = (
            [content] if isinstance(content, str) else [p.get("text") or str(p) for p in content]
        )
        texts[message["role"] in ("system", "developer")] += " ".join(parts).split()
    return " ".join(texts[True]), " ".join(texts[False])


def from_teacher(
    engine: capabilities.Renders,
    run: Run,
    taught: list[Trajectory],
    folder: str,
    floor: float | None,
) -> list[list[Triplet]]:
    """The good ones among a teacher's rollouts."""
    scored = [(each, return_of(each.rollout) or 0.0) for each in taught]
    rewards = [reward for _, reward in scored]
    if floor is None and are_equal(rewards) and max(rewards) <= 0:
        raise UsageError(
            f"the teacher always scored {rewards[0]:g}: if that is good, set min_reward"
        )
    floor = min(fmean(rewards), max(rewards)) if floor is None else floor
    examples = []
    for trajectory in (each for each, reward in scored if reaches(reward, floor)):
        calls = []
        for call in trajectory.calls:
            said, (choice, *_) = call.model_call, call.model_call["choices"]
            if choice["finish_reason"] == "length":  # it would teach the model to stop there
                continue
            extra = run.request_defaults | said.get("template", {})
            request = ChatRequest(said["messages"], said["tools"], extra=extra, agent=call.agent)
            try:
                calls.append(engine.encode(request, choice["message"]))
            except RequestError as error:
                raise UsageError(f"{folder}, rollout {trajectory.rollout.id}: {error}") from None
        if calls := list(filter(run.selects, calls)):
            examples.append(calls)
    if not examples:
        raise UsageError(
            f"no rollout in {folder} has a reward of {floor:g} and a whole reply by a selected "
            "agent: lower min_reward, or widen --agent-match"
        )
    logger.info(
        "Imitating %d of %d rollouts, with rewards from %g", len(examples), len(scored), floor
    )
    return examples
