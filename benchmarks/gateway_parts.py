"""For gateway.py: an agent that only lends its key, and, as a program, the fixed-reply upstream."""

import asyncio
import itertools
import json
import sys
from pathlib import Path
from typing import Any

from aiohttp import web

import agl

PROMPT_TOKENS, REPLY_TOKENS = 2000, 40


async def lend(task: dict[str, Any], llm: agl.LLM) -> float:
    Path(task["file"]).write_text(json.dumps(vars(llm)))
    return await asyncio.sleep(3600, 0.0)


def upstream() -> web.Application:
    scores = [{"token": "word", "logprob": -0.25, "top_logprobs": []}] * REPLY_TOKENS
    choice = {"index": 0, "message": {"role": "assistant", "content": "word " * REPLY_TOKENS}}
    choice |= {"finish_reason": "stop", "token_ids": [1234] * REPLY_TOKENS}
    reply = {
        "choices": [choice | {"logprobs": {"content": scores}}],
        "usage": {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": REPLY_TOKENS},
        "prompt_token_ids": ["FIRST", *range(10_001, 10_000 + PROMPT_TOKENS)],
    }
    template, numbers = json.dumps(reply, separators=(",", ":")).encode(), itertools.count()

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        # No two prompts start alike, so that a store cannot save on what they share.
        body = template.replace(b'"FIRST"', b"%d" % next(numbers))
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    return app


if __name__ == "__main__":
    web.run_app(upstream(), host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
