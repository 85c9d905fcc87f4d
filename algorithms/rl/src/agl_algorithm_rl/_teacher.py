"""On-policy distillation: a teacher scores each token that the policy sampled."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean
from typing import Protocol, cast, runtime_checkable

from agl import UsageError
from agl.plugin import ChatRequest, Engine, TrainableEngine, Triplet, capabilities
from agl_algorithm_rl._batch import Batch

_SAMPLE = "The 12 teachers' tokens, naïvely: SELECT x_1 FROM t;"


def distilled(
    advantage: float, sampled: Sequence[float], teachers: Sequence[float], share: float
) -> list[float]:
    """Mixes in each token's teacher log-probability minus the policy's: the negative reverse KL."""
    pairs = zip(sampled, teachers, strict=True)
    return [(1 - share) * advantage + share * (theirs - ours) for ours, theirs in pairs]


@runtime_checkable
class _Tokenizer(capabilities.Renders, capabilities.Decodes, Protocol):
    pass


class Teacher:
    def __init__(self, name: str, engine: Engine, student: Engine, share: float) -> None:
        self._name, self._share = name, share
        if not (
            isinstance(engine, TrainableEngine)
            and isinstance(engine, _Tokenizer)
            and isinstance(student, _Tokenizer)
        ):
            raise UsageError("teacher needs engines that score and decode tokens: use engine=torch")
        self._learner, self._decoders = engine.learner, [student, engine]
        request = ChatRequest([{"role": "user", "content": _SAMPLE}])
        reply = {"role": "assistant", "content": _SAMPLE}
        self._check(student.encode(request, reply))
        self._policy = engine.encode(request, reply).policy

    async def mix_into(self, batch: Batch) -> float:
        """Mixes its scores into the advantages. Returns the reverse KL, in nats a token."""
        calls = [dataclasses.replace(call, policy=self._policy) for call in batch.triplets]
        for call in calls:
            self._check(call)
        scores = await self._learner.logprobs(calls)
        each = iter(scores)
        batch.rollouts = [
            [
                (call, distilled(cast(float, own), call.logprobs, next(each), self._share))
                for call, own in rollout
            ]
            for rollout in batch.rollouts
        ]
        pairs = zip(calls, scores, strict=True)
        return fmean(
            a - b for call, theirs in pairs for a, b in zip(call.logprobs, theirs, strict=True)
        )

    def _check(self, call: Triplet) -> None:
        ours, theirs = (each.decode(call.prompt_ids + call.response_ids) for each in self._decoders)
        if ours != theirs:
            raise UsageError(
                f"the teacher {self._name} has another tokenizer: it reads {ours[-40:]!r} as "
                f"{theirs[-40:]!r}. Choose a larger model of the same family, or imitate its "
                "rollouts with --algorithm sft"
            )
