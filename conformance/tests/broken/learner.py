"""The torch engine, with one rule of its learner broken in each subclass."""

import dataclasses
import tempfile
import types
from pathlib import Path

import torch

from agl_engine_torch._conformance import model
from broken.engine import Patched


def without_moments(folder):
    state = torch.load(folder / "optimizer.pt")
    torch.save(state | {"optimizer": {}}, folder / "optimizer.pt")


class Logprobs(Patched):
    seen = "scored alone"

    async def learner_logprobs(self, real, triplets):
        return [each[::-1] for each in await real(triplets)]


class Step(Patched):
    seen = "their log-probability went"

    def learner_step(self, real, triplets, loss):
        return real(triplets, types.SimpleNamespace(term=lambda *args: -loss.term(*args)))


class RateFactor(Patched):
    seen = "the steps move a token"

    def learner_step(self, real, triplets, loss, **_):
        return real(triplets, loss)


class Undo(Patched):
    """It puts back the weights alone."""

    seen = "the next step"

    async def learner_undo(self, real):
        await real()
        with tempfile.TemporaryDirectory() as folder:
            await self.learner.save(Path(folder))
            without_moments(Path(folder))
            await self.learner.load(Path(folder))


class Rescale(Patched):
    """It barely shortens the step."""

    seen = "the next step"

    def learner_rescale(self, real, factor):
        return real(1 - factor / 4)


class HiddenStates(Patched):
    seen = "moves its own state"

    async def learner_hidden_states(self, real, triplets):
        longer = [dataclasses.replace(t, response_ids=[*t.response_ids, 0]) for t in triplets]
        return [states[1:] for states in await real(longer)]


class Reference(Patched):
    seen = "it moved by"

    def learner_logprobs(self, real, triplets, **_):
        return real(triplets)


class Checkpoints(Patched):
    seen = "the next step"

    def learner_load(self, real, folder):
        without_moments(folder)
        return real(folder)


class Export(Patched):
    seen = "differ by"

    async def learner_export(self, real, folder, dtype, *, adapter):
        model(folder)
