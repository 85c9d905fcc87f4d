"""Sends a call's reply: whole, or as events while the model writes it."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator

from aiohttp import web

from agl._contracts.chat import Choice, Completion, Delta
from agl._contracts.errors import AGLError, RequestError
from agl._gateway import chat, completions, events, gemini, http, messages, responses
from agl._gateway.api import ChatAPI, ParsedRequest

OnDelta = Callable[[Delta], None]
Answer = Callable[[OnDelta | None], Awaitable[Completion]]
"""Returns only once the call is recorded, so a stream never ends before that."""

_EVENTS: dict[ChatAPI, type[events.Events]] = {
    chat: events.ChatEvents,
    completions: events.CompletionsEvents,
    gemini: events.GeminiEvents,
    messages: events.MessagesEvents,
    responses: events.ResponsesEvents,
}


async def respond(
    request: web.Request, parsed: ParsedRequest, call_id: str, answer: Answer
) -> web.StreamResponse:
    """Raises ConnectionError, or is cancelled, if the client does not get it all."""
    api, headers = http.api_of(request.path) or chat, {http.CALL_HEADER: call_id}
    if parsed.stream:
        return await _Stream(request, parsed, call_id).send(answer)
    response = web.json_response(api.reply(parsed, await answer(None), call_id), headers=headers)
    await response.prepare(request)
    await response.write_eof()
    return response


class _Stream:
    """Sends nothing until the first delta, so that an earlier error is a plain HTTP error."""

    def __init__(self, request: web.Request, parsed: ParsedRequest, call_id: str) -> None:
        self._request = request
        self._parsed = parsed
        self._call_id = call_id
        self._api = http.api_of(request.path) or chat
        headers = {http.CALL_HEADER: call_id, "Content-Type": "text/event-stream; charset=utf-8"}
        self._response = web.StreamResponse(headers=headers)
        self._events: events.Events | None = None
        self._sent: dict[int, list[str]] = defaultdict(lambda: ["", ""])

    async def send(self, answer: Answer) -> web.StreamResponse:
        deltas: asyncio.Queue[Delta | None] = asyncio.Queue()
        answering = asyncio.ensure_future(answer(deltas.put_nowait))
        answering.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while delta := await deltas.get():
                await self._write(self._add(delta))
            completion = await answering
        except AGLError as error:
            if not self._events:
                raise
            refusal = (
                error if isinstance(error, RequestError) else RequestError(str(error), status=500)
            )
            last = self._events.fail(refusal)
        else:
            last = "".join(self._end(completion))
        finally:
            answering.cancel()
            await asyncio.gather(answering, return_exceptions=True)
        # One write: a client hangs up after the last event, which must not look like a cut stream.
        await self._response.prepare(self._request)
        await self._response.write_eof(last.encode())
        return self._response

    def _add(self, delta: Delta) -> Iterator[str]:
        if not self._events:
            nothing = Completion([Choice({"content": ""}, "stop")], [], delta.prompt_tokens, 0)
            skeleton = self._api.reply(self._parsed, nothing, self._call_id)
            self._events = _EVENTS[self._api](self._parsed, skeleton)
            yield from self._events.begin()
        if delta.thought or delta.words:
            sent = self._sent[delta.choice]
            sent[:] = sent[0] + delta.thought, sent[1] + delta.words
            yield from self._events.add(delta)

    def _end(self, completion: Completion) -> Iterator[str]:
        for index, choice in enumerate(completion.choices):
            texts = (choice.message.get(key) or "" for key in ("reasoning_content", "content"))
            thought, words = (
                t[len(sent) :] for t, sent in zip(texts, self._sent[index], strict=True)
            )
            yield from self._add(Delta(index, thought, words, completion.prompt_tokens))
        assert self._events
        yield from self._events.end(self._api.reply(self._parsed, completion, self._call_id))

    async def _write(self, texts: Iterable[str]) -> None:
        data = "".join(texts).encode()
        await self._response.prepare(self._request)
        await self._response.write(data)
