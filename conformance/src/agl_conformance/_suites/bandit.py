"""A trainable engine with four weights: it answers with one of four letters."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl.plugin import (
    ChatRequest,
    Choice,
    Completion,
    EngineSpec,
    Learner,
    Loss,
    Options,
    Sample,
    Sampler,
    TokenRequest,
    Triplet,
    Weights,
)

LETTERS = "abcd"
_STEP = 0.4


@dataclass
class Journal:
    """The state of one model, which outlives its engines so that a rule can read it."""

    logits: list[float] = field(default_factory=lambda: [0.0] * len(LETTERS))
    trained: list[Triplet] = field(default_factory=list)
    has_discouraged: bool = False
    """Whether a loss ever rose with a reply's probability."""


journals: dict[str, Journal] = {}


def log_softmax(logits: list[float], temperature: float = 1.0) -> list[float]:
    total = math.log(sum(math.exp(logit / temperature) for logit in logits))
    return [logit / temperature - total for logit in logits]


class BanditSampler(Sampler):
    """It has its own copy of the weights, so an algorithm that forgets `load` learns nothing."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._logits, self._version = journal, journal.logits, 0

    async def close(self) -> None:
        pass

    async def sample(self, request: TokenRequest) -> list[Sample]:
        logprobs = log_softmax(self._logits, request.temperature or 1.0)
        chances = list(map(math.exp, logprobs))
        tokens = random.Random(request.seed).choices(range(4), chances, k=request.n)
        return [Sample([token], [logprobs[token]], self._version) for token in tokens]

    async def load(self, weights: Weights) -> None:
        self._logits, self._version = self._journal.logits, weights.version()


class BanditLearner(Learner):
    """Every step has the same length, so that no rule depends on a learning rate."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._reference, self._version = journal, journal.logits, 0

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    def version(self) -> int:
        return self._version

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        logits = self._reference if reference else self._journal.logits
        return [[log_softmax(logits, t.temperature)[i] for i in t.response_ids] for t in triplets]

    async def step(
        self,
        triplets: Sequence[Triplet],
        loss: Loss,
        *,
        rate_factor: float = 1.0,
        undoable: bool = False,
    ) -> dict[str, float]:
        import torch

        logits = torch.tensor(self._journal.logits, dtype=torch.float64, requires_grad=True)
        terms, scores = [], []
        for index, triplet in enumerate(triplets):
            logprobs = (logits / triplet.temperature).log_softmax(0)
            entropy = -(logprobs.exp() * logprobs).sum()
            scores.append(logprobs[triplet.response_ids])
            terms.append(loss.term(index, scores[-1], entropy[None]))
        total = torch.stack(terms).sum()
        gradient, *slopes = torch.autograd.grad(total, [logits, *scores])
        self._journal.has_discouraged |= any(bool((slope > 0).any()) for slope in slopes)
        norm = float(gradient.norm())
        self._journal.logits = (logits - _STEP * gradient / max(norm, 1e-9)).tolist()
        self._journal.trained += triplets
        self._version += 1
        return {"loss": total.item(), "grad_norm": norm}

    async def keep_reference(self) -> None:
        self._reference = self._journal.logits

    async def hidden_states(self, triplets: Sequence[Triplet]) -> list[Any]:
        import torch

        return [torch.eye(1, 2) for _ in triplets]

    async def write_weights(self, folder: Path) -> None:
        (folder / "bandit.json").write_text(json.dumps([self._journal.logits, self._version]))

    async def save(self, folder: Path) -> None:
        await self.write_weights(folder)

    async def load(self, folder: Path) -> None:
        self._journal.logits, self._version = json.loads((folder / "bandit.json").read_text())

    async def export(self, folder: Path, dtype: str | None, *, adapter: bool) -> None:
        await self.write_weights(folder)


class Bandit:
    def __init__(self, spec: EngineSpec, options: Options) -> None:
        journal = journals.setdefault(spec.model, Journal())
        journal.logits = Journal().logits
        self.sampler, self.learner = BanditSampler(journal), BanditLearner(journal)

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def complete(self, request: ChatRequest) -> Completion:
        prompt = _tokens(request)
        how = {"seed": request.seed, "conversation": request.conversation}
        asked = TokenRequest(prompt, 1, temperature=request.temperature or 0, **how)
        (sample,) = await self.sampler.sample(asked)
        message = {"role": "assistant", "content": LETTERS[sample.ids[0]]}
        choice = Choice(message, "stop", sample.ids, sample.logprobs)
        return Completion([choice], prompt, len(prompt), 1, sample.version, cost=0.0)

    def encode(self, request: ChatRequest, reply: dict[str, Any]) -> Triplet:
        return Triplet(_tokens(request), [LETTERS.index(reply["content"])], agent=request.agent)

    def count_tokens(self, request: ChatRequest) -> int:
        return len(_tokens(request))


def _tokens(request: ChatRequest) -> list[int]:
    return list(json.dumps(request.messages).encode())
