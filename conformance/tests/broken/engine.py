"""The scripted and the torch engine, with one rule broken in each subclass."""

import asyncio
import dataclasses
import functools
import random

from agl.plugin import RequestError, ScriptedEngine
from agl_engine_torch._engine import TorchEngine


class Ignoring(ScriptedEngine):
    async def complete(self, request):
        return await super().complete(dataclasses.replace(request, **self.changes(request)))


class Choices(Ignoring):
    seen = "the replies' roles"

    def changes(self, request):
        return {"n": 1}


class Length(Ignoring):
    seen = "'stop')"

    def changes(self, request):
        return {"max_tokens": None}


class Stop(Ignoring):
    seen = "the reply"

    def changes(self, request):
        return {"stop": []}


class Seeds(Ignoring):
    seen = "in one batch"

    def changes(self, request):
        return {"seed": random.getrandbits(30), "max_tokens": None}


class JsonOutput(Ignoring):
    seen = "This is scripted"

    def changes(self, request):
        return {"response_format": None}


class Context(Ignoring):
    seen = "it answered"

    def changes(self, request):
        return {"messages": [m | {"content": m["content"][:99]} for m in request.messages]}


class Images(Ignoring):
    seen = "added no token"

    def changes(self, request):
        return {"messages": [m | {"content": m["content"][:1]} for m in request.messages]}


class Tokens(ScriptedEngine):
    seen = "the replies' ids"

    async def complete(self, request):
        completion = await super().complete(request)
        completion.choices[0].token_ids.pop()
        return completion


class Cancellation(ScriptedEngine):
    seen = "the batch was dropped"
    dropped = False

    async def complete(self, request):
        try:
            await asyncio.sleep(0.2)
        except asyncio.CancelledError:
            self.dropped = True
            raise
        if self.dropped:
            raise RequestError("the batch was dropped")
        return await super().complete(request)


class Patched(TorchEngine):
    """Each of a subclass's methods named `sampler_X` or `learner_X` wraps that part's X."""

    def __init__(self, spec, options):
        super().__init__(spec, options)
        for name in dir(self):
            owner, _, method = name.partition("_")
            if owner in ("sampler", "learner") and method:
                part = getattr(self, owner)
                setattr(part, method, functools.partial(getattr(self, name), getattr(part, method)))


class Logprobs(Patched):
    seen = "differ by"

    def learner_logprobs(self, real, triplets):
        return real([dataclasses.replace(t, temperature=1.0) for t in triplets])


class Encoding(TorchEngine):
    seen = "the token that ends a reply"

    def encode(self, request, reply):
        triplet = super().encode(request, reply)
        return dataclasses.replace(triplet, response_ids=triplet.response_ids[:-2])


class ImageTraining(Patched):
    seen = "another image changes no log-probability"

    def learner_logprobs(self, real, triplets):
        return real([dataclasses.replace(t, images=triplets[0].images) for t in triplets])
