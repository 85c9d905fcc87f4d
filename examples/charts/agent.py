"""Answers a question about a chart."""

import re

from openai import AsyncOpenAI

import agl


@agl.rollout
async def solve(task: dict, llm: agl.LLM) -> float:
    chart = {"type": "image_url", "image_url": {"url": task["chart"]}}
    question = {"type": "text", "text": task["question"]}
    messages: list = [{"role": "user", "content": [chart, question]}]
    async with AsyncOpenAI(base_url=llm.base_url, api_key=llm.api_key) as client:
        reply = await client.chat.completions.create(model=llm.model, messages=messages)
    words = re.findall(r"\w+", (reply.choices[0].message.content or "").lower())
    return float(words[:1] == [task["answer"]])
