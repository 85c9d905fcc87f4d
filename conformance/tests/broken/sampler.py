"""The torch engine, with one rule of its sampler broken in each subclass."""

import dataclasses
import random

from broken.engine import Patched


class Samples(Patched):
    seen = "of at most 5"

    def sampler_sample(self, real, request):
        return real(dataclasses.replace(request, max_tokens=request.max_tokens + 1))


class StopIds(Patched):
    seen = "the reply"

    def sampler_sample(self, real, request):
        return real(dataclasses.replace(request, stop_ids=()))


class Seeds(Patched):
    seen = "in one batch"

    def sampler_sample(self, real, request):
        return real(dataclasses.replace(request, seed=random.getrandbits(30)))


class Loading(Patched):
    """It answers from a cache that outlives the weights."""

    seen = "differ by"
    cached = None

    async def sampler_sample(self, real, request):
        self.cached = self.cached or await real(request)
        return [dataclasses.replace(each, version=self.learner.version()) for each in self.cached]
