"""A task's right reply, and the prompts at which the agent asks for it."""

import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from agl import AGLError, UsageError
from agl.plugin import Message, Run, Trajectory, load_function, reaches, return_of
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._chats import read_reply

logger = logging.getLogger("agl")
Task = dict[str, Any]


def _message(reply: Any) -> Message:
    if isinstance(reply, dict) and (reply.get("role") == "assistant" or "tool_calls" in reply):
        return read_reply(reply)
    text = reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False)
    return {"role": "assistant", "content": text}


class References:
    def __init__(self, source: str) -> None:
        self._source = source
        self._function = None
        self._has_worked = self._has_warned = False

    def check(self, tasks: Sequence[Task]) -> None:
        if not any(self._source in task for task in tasks):
            if ":" not in self._source:
                names = ", ".join(map(repr, dict.fromkeys(key for task in tasks for key in task)))
                raise UsageError(
                    f"reference: no training task has a column {self._source!r}. Name one of "
                    f"{names:.300}, or a file.py:function"
                )
            self._function = load_function(self._source)
        if not any(map(self.replies, tasks)):
            raise UsageError(f"reference: {self._source} is empty for every training task")

    def replies(self, task: Task) -> list[Message]:
        """One for each call in turn. None at all if the task has no reference."""
        try:
            given = self._function(task) if self._function else task.get(self._source)
            replies = given if isinstance(given, list | tuple) else [given]
            return [_message(each) for each in replies if each is not None and each != ""]
        except Exception as error:
            raise UsageError(
                f"reference: {self._source} fails on the task {json.dumps(task):.200} "
                f"({type(error).__name__}: {error})"
            ) from error

    async def batch(self, run: Run, step: int, tasks: Iterable[tuple[int, Task]]) -> Batch:
        """Runs the agent on the references. One that does not earn the reward is not imitated."""
        given = {
            number: (task, replies) for number, task in tasks if (replies := self.replies(task))
        }
        batch, failed = Batch(), []
        for each in await run.demonstrate(step, given):
            # A call for several choices has the same triplet for each.
            calls = {call.call_id: call for call in each.triplets if not call.logprobs}
            earned = return_of(each.rollout)
            if calls and earned is not None and reaches(earned, run.success_reward):
                batch.rollouts.append([(call, 1.0) for call in calls.values()])
                batch.verdicts[each.rollout.id] = None
            else:
                reason = "reference_failed" if calls else "no_matching_calls"
                batch.verdicts[each.rollout.id] = each.rollout.reason or reason
                failed.append(each)
        self._has_worked |= bool(batch.rollouts) or step > 1
        if failed and not self._has_worked:
            raise AGLError(
                f"none of the first {len(failed)} references earns success_reward "
                f"({run.success_reward:g}): {_what_happened(failed[0])}. Write each as the agent "
                "expects its reply, choose the calls with --agent-match, or lower success_reward"
            )
        if failed and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A reference that does not earn success_reward is not imitated: %s.",
                _what_happened(failed[0]),
            )
        return batch


def _what_happened(trajectory: Trajectory) -> str:
    rollout = trajectory.rollout
    task = f"the task {json.dumps(rollout.task):.200}"
    if rollout.reward is None:
        return f"{task} failed with {rollout.reason} ({rollout.error or ''!r:.300})"
    return f"{task} earned {return_of(rollout):g} after {len(trajectory.calls)} calls"
