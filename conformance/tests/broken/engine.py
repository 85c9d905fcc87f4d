"""The scripted and the torch engine, with one rule broken in each subclass."""

import asyncio
import dataclasses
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


class Logprobs(TorchEngine):
    seen = "differ by"

    async def logprobs(self, triplets, **options):
        return await super().logprobs([dataclasses.replace(t, temperature=1.0) for t in triplets])


class Update(TorchEngine):
    seen = "their log-probability went"

    async def update(self, triplets, loss):
        return await super().update(triplets, lambda *args: -loss(*args))


class Versions(TorchEngine):
    seen = "differ by"

    def _drop_cache(self):
        pass


class Reference(TorchEngine):
    seen = "it moved by"

    async def logprobs(self, triplets, **options):
        return await super().logprobs(triplets)


class Checkpoints(TorchEngine):
    seen = "the next step"

    async def load(self, folder):
        self._learner.restore_optimizer = lambda state: None
        await super().load(folder)


class Export(TorchEngine):
    seen = "differ by"

    async def export(self, folder):
        from agl_engine_torch._conformance import model

        model(folder)


class Encoding(TorchEngine):
    seen = "the token that ends a reply"

    def encode(self, request, reply):
        triplet = super().encode(request, reply)
        return dataclasses.replace(triplet, response_ids=triplet.response_ids[:-2])


class States(TorchEngine):
    seen = "moves its own state"

    async def states(self, triplets):
        longer = [dataclasses.replace(t, response_ids=[*t.response_ids, 0]) for t in triplets]
        return [states[1:] for states in await super().states(longer)]


class ImageTraining(TorchEngine):
    seen = "another image changes no log-probability"

    async def logprobs(self, triplets, **options):
        first = triplets[0].images
        return await super().logprobs([dataclasses.replace(t, images=first) for t in triplets])
