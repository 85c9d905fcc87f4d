"""A simulated user: a frozen model plays the other side of a conversation, from a goal."""

import functools
from typing import Any

import openai

import agl
from agl.plugin import SIMULATED_USER

_DONE = "[DONE]"
_PROMPT = """\
You are a customer who is talking to an assistant. You are not the assistant.
{goal}
Answer the assistant in one short sentence. Give only facts that are written above.
When nothing more is left to ask, reply with {done} alone."""
_GREETING = "Hello! How can I help you?"


class SimulatedUser:
    """One conversation's user. The setting `user_model` says which model plays it.

    `opening` is its first message; without one the model writes that too. It leaves after
    `max_turns` messages. At temperature 0, the rollouts of a group meet the same user.
    """

    def __init__(
        self,
        llm: agl.LLM,
        goal: str,
        opening: str | None = None,
        *,
        max_turns: int = 5,
        temperature: float = 0.0,
        max_tokens: int = 256,
    ) -> None:
        if max_turns < 1:
            raise agl.UsageError("max_turns must be 1 or more")
        self._llm, self._opening, self._turns_left = llm, opening, max_turns
        prompt = _PROMPT.format(goal=goal, done=_DONE)
        # The roles are swapped: to the model, the agent is the user.
        self._messages = [{"role": "system", "content": prompt}]
        self._request: dict[str, Any] = {"model": llm.model, "messages": self._messages}
        self._request |= {"temperature": temperature, "max_tokens": max_tokens}

    def reply(self, text: str = _GREETING) -> str | None:
        """What the user says to the agent's text, or None if it has left. With no text it opens."""
        if not self._needs_model(text):
            return self._say(self._opening)
        client = _client(self._llm.base_url).with_options(api_key=self._llm.api_key)
        with agl.agent(SIMULATED_USER):
            reply = client.chat.completions.create(**self._request)
        return self._say(reply.choices[0].message.content)

    async def areply(self, text: str = _GREETING) -> str | None:
        """`reply`, for an async agent."""
        if not self._needs_model(text):
            return self._say(self._opening)
        client = _async_client(self._llm.base_url).with_options(api_key=self._llm.api_key)
        with agl.agent(SIMULATED_USER):
            reply = await client.chat.completions.create(**self._request)
        return self._say(reply.choices[0].message.content)

    def _needs_model(self, text: str) -> bool:
        self._messages.append({"role": "user", "content": text})
        return self._turns_left > 0 and not self._opening

    def _say(self, text: str | None) -> str | None:
        is_first, self._opening = len(self._messages) == 2, None
        said, done, _ = (text or "").partition(_DONE)
        # Words before the mark still reach the agent: they may hold the answer that it asked for.
        self._turns_left = 0 if done or not said.strip() else self._turns_left - 1
        if is_first and not said.strip():
            raise agl.Retry("the simulated user opened with nothing: give it an opening")
        self._messages.append({"role": "assistant", "content": said.strip()})
        return said.strip() or None


# The header names the caller even where AGL does not route the client.
_HEADERS = {"AGL-Agent": SIMULATED_USER}


@functools.cache
def _client(base_url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=base_url, api_key="unset", default_headers=_HEADERS)


@functools.cache
def _async_client(base_url: str) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(base_url=base_url, api_key="unset", default_headers=_HEADERS)
