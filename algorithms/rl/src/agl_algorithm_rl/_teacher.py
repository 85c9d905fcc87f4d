"""On-policy distillation: a teacher scores each token that the policy sampled."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean
from typing import cast

from agl import UsageError
from agl.plugin import ChatRequest, Engine, TrainableEngine, Triplet, capabilities
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._engines import needing

_SAMPLE = "The 12 teachers' tokens, naïvely: SELECT x_1 FROM t;"


def distilled(
    advantage: float, sampled: Sequence[float], teachers: Sequence[float], share: float
) -> list[float]:
    """A token gains by how much likelier the teacher finds it: minus its part of the reverse KL."""
    pairs = zip(sampled, teachers, strict=True)
    return [(1 - share) * advantage + share * (theirs - ours) for ours, theirs in pairs]


class Teacher:
    def __init__(self, name: str, engine: Engine, student: Engine, share: float) -> None:
        self._name, self._share = name, share
        self._engine = needing(engine, TrainableEngine, "teacher")
        self._decoders = [needing(e, capabilities.Decodes, "teacher") for e in (student, engine)]
        request = ChatRequest([{"role": "user", "content": _SAMPLE}])
        reply = {"role": "assistant", "content": _SAMPLE}
        self._check(needing(student, capabilities.Encodes, "teacher").encode(request, reply))
        self._policy = (
            needing(engine, capabilities.Encodes, "teacher").encode(request, reply).policy
        )

    async def advise(self, batch: Batch) -> float:
        """Mixes its scores into the advantages. Returns the reverse KL, in nats a token."""
        calls = [dataclasses.replace(call, policy=self._policy) for call in batch.triplets]
        for call in calls:
            self._check(call)
        scores = await self._engine.logprobs(calls)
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
