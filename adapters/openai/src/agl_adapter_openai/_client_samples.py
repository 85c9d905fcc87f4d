"""Sample agents on the plain client, for agl-conformance. `agl.agent` names their calls."""

from openai import AsyncOpenAI, OpenAI

import agl

title = "OpenAI client"
library = "openai"
unsupported = dict.fromkeys(
    ("tool-spans", "tool-parents", "tool-errors"), "the client runs no tools; use `agl.span`"
)
own_spans = ["writer"]

Clients = tuple[OpenAI, AsyncOpenAI]
_MODEL = "gpt-4.1-mini"


def connect() -> Clients:
    return OpenAI(), AsyncOpenAI()


@agl.agent("writer")
def answer(clients: Clients, text: str) -> str | None:
    reply = clients[0].chat.completions.create(
        model=_MODEL, messages=[{"role": "user", "content": text}]
    )
    return reply.choices[0].message.content


@agl.agent("writer")
async def answer_async(clients: Clients, text: str) -> str:
    return (await clients[1].responses.create(model=_MODEL, input=text)).output_text


@agl.agent("writer")
def stream(clients: Clients, text: str) -> str:
    with clients[0].responses.stream(model=_MODEL, input=text) as events:
        return events.get_final_response().output_text


def team(clients: Clients, text: str) -> str:
    draft = answer(clients, text) or ""
    with agl.agent("critic"):
        return clients[0].responses.create(model=_MODEL, input=draft).output_text
