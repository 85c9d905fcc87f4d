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
    Triplet,
    capabilities,
    read_run,
    return_of,
)
from agl_algorithm_rl._chats import read_chat

logger = logging.getLogger("agl")


def from_chats(engine: capabilities.Encodes, run: Run) -> list[list[Triplet]]:
    examples = []
    for number, row in enumerate(run.train_tasks, 1):
        chat = read_chat(row, number)
        about = {"tools": chat.tools, "agent": row.get("agent"), "extra": run.request_defaults}
        try:
            calls = [
                engine.encode(ChatRequest(chat.messages[:index], **about), chat.messages[index])
                for index in chat.replies
            ]
        except (RequestError, LookupError, TypeError) as error:
            raise UsageError(f"training row {number} cannot be rendered: {error}") from None
        if calls[0].policy is None:
            raise UsageError(f"training row {number}: its `agent` matches none of the policies")
        examples.append(calls)
    return examples


async def from_teacher(
    engine: capabilities.Encodes, run: Run, folder: Path, floor: float | None
) -> list[list[Triplet]]:
    """Its good rollouts on this run's training tasks. Held-out tasks never come in this way."""
    wanted = {json.dumps(task, sort_keys=True) for task in run.train_tasks}
    scored = [
        (each, earned)
        for each in await read_run(folder)
        if (earned := return_of(each.rollout)) is not None
        and (each.rollout.is_from_use or json.dumps(each.rollout.task, sort_keys=True) in wanted)
    ]
    if not scored:
        raise UsageError(
            f"{folder} holds no rollout of a training task: make it with "
            f"`agl eval AGENT --data TRAIN --model TEACHER --run {folder}`"
        )
    rewards = [reward for _, reward in scored]
    if floor is None and min(rewards) == max(rewards) <= 0:
        raise UsageError(
            f"the teacher always scored {rewards[0]:g}: if that is good, set min_reward"
        )
    floor = min(fmean(rewards), max(rewards)) if floor is None else floor
    examples = []
    for trajectory in (each for each, reward in scored if reward >= floor):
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
