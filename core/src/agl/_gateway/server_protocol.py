"""The wire format between AGL's clients and a server, for a plugin that is that server."""

from typing import ClassVar

from aiohttp import web
from pydantic import BaseModel

from agl._contracts.rollouts import Claim
from agl._contracts.store import RunnerStore
from agl._gateway import bodies, chat, completions, gemini, http, messages, otlp, responses, tunnel
from agl._storage import wire


class ServerProtocol:
    store_prefix = wire.PREFIX
    store_methods = wire.METHODS
    """Each is a route: the prefix, and its name."""
    queue_prefix = wire.QUEUE
    """Begins a queue's name where it stands in place of a run's id."""
    max_store_bytes = bodies.MAX_STORE_BYTES
    arguments_of = staticmethod(wire.arguments_of)
    result_of = staticmethod(wire.result_of)
    decode_arguments = staticmethod(wire.decode_arguments)
    encode = staticmethod(wire.encode)

    trainer_route = tunnel.ROUTE
    """A trainer's WebSocket, down which its run's model calls go."""
    model_routes: ClassVar[dict[str, type[BaseModel]]] = {
        **{path: messages.MessagesBody for path in (*http.APIS, *http.COUNTING_ROUTES)},
        **{path: gemini.GeminiBody for path, api in http.APIS.items() if api is gemini},
        "/v1/completions": completions.CompletionsBody,
        "/v1/chat/completions": chat.ChatBody,
        "/v1/responses": responses.ResponsesBody,
    }
    passed_on = staticmethod(http.passed_on)

    traces_route = otlp.ROUTE
    receive_traces = staticmethod(otlp.over_http)
    receiving_traces_over_grpc = staticmethod(otlp.over_grpc)

    @staticmethod
    async def authorize(store: RunnerStore, request: web.Request) -> Claim:
        """The running attempt that the request's key opens. Raises RequestError."""
        return await http.authorize(store, http.keys_of(request))
