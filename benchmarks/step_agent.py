"""Our side of train_step.py, and of long_rollouts.py."""

import functools
import zlib
from typing import Any

from openai import OpenAI

import agl


@functools.cache
def client(base_url: str) -> OpenAI:
    return OpenAI(base_url=base_url, api_key="unset")


def solve(task: dict[str, Any], llm: agl.LLM) -> float:
    chat, messages = client(llm.base_url).with_options(api_key=llm.api_key).chat, []
    for text in (task["prompt"], *task["tool_outputs"]):
        messages.append({"role": "user", "content": text})
        reply = chat.completions.create(
            model=llm.model, messages=messages, max_tokens=task["reply_tokens"]
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    return zlib.crc32(str(messages).encode()) / 2**32
