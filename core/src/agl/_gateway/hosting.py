"""The routes of `agl host`: a model for an agent in use, with no run around it."""

import asyncio
import dataclasses
import json
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from aiohttp import web
from pydantic import BaseModel, Field

from agl._contracts import lessons
from agl._contracts.chat import ChatRequest, Completion
from agl._contracts.errors import RequestError
from agl._contracts.trajectories import Span
from agl._gateway import http, messages, responses
from agl._gateway.api import Json
from agl._gateway.bodies import read_json
from agl._gateway.conversations import ConversationHints, Conversations
from agl._gateway.recorder import Call, Recorder
from agl._gateway.responding import OnDelta, respond
from agl._gateway.service import HTTPService
from agl._gateway.sized_cache import SizedCache

logger = logging.getLogger("agl")

_CACHE_BYTES = 64 * 2**20
_TOKEN_BYTES = 40  # in a Python list


@dataclass(frozen=True)
class HostedModel:
    name: str
    """With several policies, the name of their base model."""
    policies: Sequence[str]
    prompts: Mapping[str, str]
    temperature: float | None
    """This and `max_tokens` are defaults, for a request that does not set them."""
    max_tokens: int | None


class _Reward(BaseModel):
    reward: float = Field(strict=True, allow_inf_nan=False)
    id: str = Field(default="", pattern=r"^[\w-]*$")
    conversation: str | None = None


class Host:
    def __init__(
        self, model: HostedModel, recorder: Recorder, conversations: Conversations
    ) -> None:
        self._model = model
        self._recorder = recorder
        self._conversations = conversations
        self._has_warned = False
        self._responses = SizedCache[Span](_CACHE_BYTES)
        """For `previous_response_id`, where there is no store to find them in."""
        self._recorder_bytes = SizedCache[int](_CACHE_BYTES)
        """The most bytes that the recorder may hold for each conversation."""

    def routes(self, service: HTTPService) -> list[web.RouteDef]:
        guarded = service.guarded
        return [
            *(web.post(path, guarded(self._answer)) for path in http.APIS),
            *(web.post(path, guarded(self._count_tokens)) for path in http.COUNTING_ROUTES),
            web.get("/v1/models", guarded(self._models)),
            web.get("/v1/prompts", guarded(self._prompts)),
            web.post("/v1/rewards", guarded(self._reward)),
        ]

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        api, headers, previous = http.api_of(request.path), request.headers, None

        async def find_call(call_id: str) -> Span | None:
            nonlocal previous
            return (previous := await self._find_call(call_id))

        parsed = await http.parse_call(request, find_call)
        agent = self._agent(unquote(headers.get("AGL-Agent", "")), parsed.fields.get("model"))
        retries = headers.get("X-Stainless-Retry-Count")
        hints = ConversationHints(
            parsed.request.messages,
            [parsed.fields, agent],
            name=headers.get("AGL-Conversation"),
            user=_user(parsed.fields),
            previous=previous,
            idempotency_key=headers.get("Idempotency-Key"),
            is_retry=None if retries is None else retries != "0",
        )
        async with self._conversations.placing(hints) as (claim, turn):
            call = Call(
                claim,
                self._with_defaults(parsed.request),
                agent,
                idempotency_key=hints.idempotency_key,
                is_retry=bool(hints.is_retry) and turn.is_sure,
                seed=secrets.randbits(31) if parsed.seed is None else parsed.seed,
                notes=parsed.notes | {"turn": vars(turn)},
                ignored=parsed.ignored,
                id=turn.id,
                lessons=self._lessons(agent, parsed.request),
            )
            completion = None

            async def answer(on_delta: OnDelta | None) -> Completion:
                nonlocal completion
                completion = await self._recorder.answer(call, on_delta)
                await self._conversations.answered(turn, hints, completion.choices[0].message)
                if api is responses and not self._conversations.is_recording:
                    self._keep_response(call, completion)
                return completion

            try:
                return await respond(request, parsed, call.id, answer)
            except (ConnectionError, asyncio.CancelledError):
                if completion:
                    await self._recorder.undelivered(call)
                raise asyncio.CancelledError from None
            finally:
                held = (self._recorder_bytes.get(turn.conversation) or 0) + _size(call, completion)
                self._recorder.forget(self._recorder_bytes.put(turn.conversation, held, held))

    def _agent(self, header: str, model: str | None) -> str | None:
        policies, base = self._model.policies, self._model.name
        if not policies:
            return header or None
        if (name := header or model) == base:
            return None
        if name and any(name == pattern or re.search(pattern, name) for pattern in policies):
            return name
        known = f"the policies are {', '.join(policies)}, and their untrained base is {base}"
        raise RequestError(f"there is no model {name!r}: {known}", "model_not_found", 404)

    def _lessons(self, agent: str | None, request: ChatRequest) -> str:
        prompts = self._model.prompts
        agent = agent or lessons.recognized(prompts, request.messages)
        if name := lessons.chosen(prompts, agent):
            return prompts[name]
        if not (agent or self._has_warned) and (names := lessons.by_agent(prompts)):
            self._has_warned = True
            logger.warning(
                "A call got no lessons, since nothing tells which agent made it: send one of %s "
                "in the header AGL-Agent.",
                ", ".join(names),
            )
        return ""

    def _with_defaults(self, own: ChatRequest) -> ChatRequest:
        temperature = self._model.temperature if own.temperature is None else own.temperature
        max_tokens = own.max_tokens or self._model.max_tokens
        return dataclasses.replace(own, temperature=temperature, max_tokens=max_tokens)

    def _keep_response(self, call: Call, completion: Completion) -> None:
        reply = {"message": completion.choices[0].message}
        said = call.notes | {"messages": call.request.messages, "choices": [reply]}
        span = Span(call.id, "", "chat", "model", 0, 0, attributes=said)
        self._responses.put(call.id, span, len(json.dumps(said)))

    async def _find_call(self, call_id: str) -> Span | None:
        if self._conversations.is_recording:
            return await self._conversations.recorded(call_id)
        return self._responses.get(call_id)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        parsed = await messages.parse(await read_json(request), self._find_call)
        count = await self._recorder.count_tokens(parsed.request)
        return web.json_response({"input_tokens": count})

    async def _models(self, request: web.Request) -> web.Response:
        return http.model_list([*self._model.policies, self._model.name])

    async def _prompts(self, request: web.Request) -> web.Response:
        return web.json_response(lessons.templates(self._model.prompts))

    async def _reward(self, request: web.Request) -> web.Response:
        try:
            given = _Reward.model_validate(json.loads((await read_json(request)).decode()))
        except ValueError:
            raise RequestError(
                'send {"reward": a number}, with a reply\'s "id" or a "conversation"'
            ) from None
        call_id = re.sub(r"^[a-z]+[-_]", "", given.id)
        ended = await self._conversations.reward(given.conversation, call_id, given.reward)
        self._recorder_bytes.drop(ended)
        self._recorder.forget([ended])
        return web.json_response({"reward": given.reward})


def _size(call: Call, completion: Completion | None) -> int:
    tokens = completion.prompt_tokens + completion.completion_tokens if completion else 0
    return len(json.dumps([call.request.messages, call.request.tools])) + _TOKEN_BYTES * tokens


def _user(fields: Json) -> object:
    """In OpenAI's two APIs, or in Anthropic's."""
    metadata = fields.get("metadata")
    given = [fields.get(name) for name in ("user", "safety_identifier", "user_profile_id")]
    given.append(metadata.get("user_id") if isinstance(metadata, dict) else None)
    return given if any(given) else None
