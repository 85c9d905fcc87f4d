"""The routes of `agl host`: a model for an agent in use, with no run around it."""

import asyncio
import dataclasses
import logging
import re
import secrets
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from agl._contracts.chat import Completion
from agl._contracts.errors import RequestError
from agl._contracts.trajectories import Span
from agl._gateway import http, messages
from agl._gateway.bodies import read_json
from agl._gateway.conversations import Conversations
from agl._gateway.recorder import Call, Recorder
from agl._gateway.responding import OnDelta, respond
from agl._gateway.service import HTTPService

logger = logging.getLogger("agl")
_MOST_RECALLED = 1000


@dataclass(frozen=True)
class Hosted:
    name: str
    policies: Sequence[str]
    prompts: Mapping[str, str]
    temperature: float | None
    """For a request that has none, as is `max_tokens`."""
    max_tokens: int | None


class _Reward(BaseModel):
    reward: float = Field(strict=True, allow_inf_nan=False)
    id: str = Field(default="", pattern=r"^[\w-]*$")
    conversation: str | None = None


class Host:
    def __init__(self, model: Hosted, recorder: Recorder, conversations: Conversations) -> None:
        self._model = model
        self._recorder = recorder
        self._conversations = conversations
        self._recent: OrderedDict[str, Span] = OrderedDict()
        self._told_of_base = False

    def routes(self, service: HTTPService) -> list[web.RouteDef]:
        guarded = service.guarded
        return [
            *(web.post(path, guarded(self._answer)) for path in http.DIALECTS),
            *(web.post(path, guarded(self._count_tokens)) for path in http.COUNTING_ROUTES),
            web.get("/v1/models", guarded(self._models)),
            web.get("/v1/prompts", guarded(self._prompts)),
            web.post("/v1/rewards", guarded(self._reward)),
        ]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        asked = await http.DIALECTS[request.path].parse(await read_json(request), self._recall)
        own, model = asked.request, self._model
        temperature = model.temperature if own.temperature is None else own.temperature
        filled = dataclasses.replace(
            own, temperature=temperature, max_tokens=own.max_tokens or model.max_tokens
        )
        name = request.headers.get("AGL-Conversation")
        claim = await self._conversations.find(name, own.messages)
        agent = unquote(request.headers.get("AGL-Agent", "")) or (
            asked.fields.get("model") if model.policies else None
        )
        seed = secrets.randbits(31) if asked.seed is None else asked.seed
        # A reply's id begins with its conversation's, so a reward can name either.
        id = claim.rollout.id + secrets.token_hex(4)
        call = Call(
            claim, filled, agent, seed=seed, notes=asked.notes, ignored=asked.ignored, id=id
        )

        async def answer(on_delta: OnDelta | None) -> Completion:
            completion = None
            try:
                completion = await self._recorder.answer(call, on_delta)
                self._note(call, completion)
                return completion
            finally:
                reply = [completion.choices[0].message] if completion else []
                if not name:
                    self._conversations.went_on(claim, [*own.messages, *reply])

        try:
            return await respond(request, asked, call.id, answer)
        except ConnectionError:
            raise asyncio.CancelledError from None

    def _note(self, call: Call, completion: Completion) -> None:
        said = {"messages": call.request.messages, "choices": [vars(completion.choices[0])]}
        self._recent[call.id] = Span(
            call.id, "", "chat", "model", 0, 0, attributes=call.notes | said
        )
        if len(self._recent) > _MOST_RECALLED:
            self._recent.popitem(last=False)
        if completion.policy is None and not self._told_of_base:
            self._told_of_base = True
            logger.warning(
                "The model name %r is none of the policies (%s), so the untrained base answers it.",
                call.agent,
                ", ".join(self._model.policies),
            )

    async def _recall(self, call_id: str) -> Span | None:
        return self._recent.get(call_id)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        asked = await messages.parse(await read_json(request), self._recall)
        return web.json_response({"input_tokens": await self._recorder.count_tokens(asked.request)})

    async def _models(self, request: web.Request) -> web.Response:
        return http.model_list(self._model.policies or [self._model.name])

    async def _prompts(self, request: web.Request) -> web.Response:
        return web.json_response(dict(self._model.prompts))

    async def _reward(self, request: web.Request) -> web.Response:
        try:
            given = _Reward.model_validate_json(await read_json(request))
        except ValidationError:
            raise RequestError(
                'send {"reward": a number}, with a reply\'s "id" or a "conversation"'
            ) from None
        call_id = re.sub(r"^[a-z]+[-_]", "", given.id)
        await self._conversations.reward(given.conversation, call_id, given.reward)
        return web.json_response({"reward": given.reward})
