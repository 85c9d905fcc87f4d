"""A trainable engine with four weights: it answers with one of four letters."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agl.plugin import ChatRequest, Choice, Completion, EngineSpec, Options, TokenLoss, Triplet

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


class Bandit:
    def __init__(self, spec: EngineSpec, options: Options) -> None:
        self._journal = journals.setdefault(spec.model, Journal())
        self._journal.logits = self._reference = Journal().logits
        self._version = 0

    async def start(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def complete(self, request: ChatRequest) -> Completion:
        logprobs = log_softmax(self._journal.logits, request.temperature or 1.0)
        (token,) = random.Random(request.seed).choices(range(4), list(map(math.exp, logprobs)))
        message = {"role": "assistant", "content": LETTERS[token]}
        prompt = list(json.dumps(request.messages).encode())
        choice = Choice(message, "stop", [token], [logprobs[token]])
        return Completion([choice], prompt, len(prompt), 1, self._version, cost=0.0)

    def version(self) -> int:
        return self._version

    def encode(self, request: ChatRequest, reply: dict[str, Any]) -> Triplet:
        prompt = list(json.dumps(request.messages).encode())
        return Triplet(prompt, [LETTERS.index(reply["content"])], agent=request.agent)

    async def states(self, triplets: Sequence[Triplet]) -> list[Any]:
        import torch

        return [torch.eye(1, 2) for _ in triplets]

    async def update(self, triplets: Sequence[Triplet], loss: TokenLoss) -> dict[str, float]:
        import torch

        logits = torch.tensor(self._journal.logits, dtype=torch.float64, requires_grad=True)
        losses, scores = [], []
        for index, triplet in enumerate(triplets):
            logprobs = (logits / triplet.temperature).log_softmax(0)
            entropy = -(logprobs.exp() * logprobs).sum()
            scores.append(logprobs[triplet.response_ids])
            losses.append(loss(index, scores[-1], entropy[None]))
        gradient, *slopes = torch.autograd.grad(torch.stack(losses).sum(), [logits, *scores])
        self._journal.has_discouraged |= any(bool((slope > 0).any()) for slope in slopes)
        norm = float(gradient.norm())
        self._journal.logits = (logits - _STEP * gradient / max(norm, 1e-9)).tolist()
        self._journal.trained += triplets
        self._version += 1
        return {"grad_norm": norm}

    async def keep_reference(self) -> None:
        self._reference = self._journal.logits

    async def logprobs(
        self, triplets: Sequence[Triplet], *, reference: bool = False
    ) -> list[list[float]]:
        logits = self._reference if reference else self._journal.logits
        return [[log_softmax(logits, t.temperature)[i] for i in t.response_ids] for t in triplets]

    async def save(self, folder: Path) -> None:
        (folder / "bandit.json").write_text(json.dumps([self._journal.logits, self._version]))

    async def load(self, folder: Path) -> None:
        self._journal.logits, self._version = json.loads((folder / "bandit.json").read_text())

    async def export(self, folder: Path) -> None:
        await self.save(folder)
