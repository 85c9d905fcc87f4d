"""A short supervised start on Spider's training queries, for a model too weak to earn a reward.

It writes a LoRA adapter, which `train.py --data DIR --model OUT` trains further.
"""

import argparse
import asyncio
import os
import random
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from langchain_core.messages import convert_to_openai_messages
from sql_tasks import Task, read_spider
from transformers import AutoTokenizer

from agl.plugin import ChatRequest, EngineSpec, Triplet, load_plugin
from agl_renderer import Renderer

# The questions of one database share its schema, which the engine then computes once.
DATABASES_PER_STEP = 3
QUESTIONS_PER_DATABASE = 5
MAX_QUERY_TOKENS = 64


def examples_by_database(model: str, tasks: list[Task]) -> list[list[Triplet]]:
    os.environ.setdefault("OPENAI_API_KEY", "unused")  # the agent builds its client on import
    from sql_agent import opening

    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    renderer = Renderer(tokenizer, [tokenizer.eos_token_id])
    examples: dict[str, list[Triplet]] = defaultdict(list)
    for task in tasks:
        query = " ".join(task["query"].split()).replace(" ,", ",")
        response = [*tokenizer.encode(query, add_special_tokens=False), tokenizer.eos_token_id]
        if len(response) <= MAX_QUERY_TOKENS:
            messages = convert_to_openai_messages(opening(task["database"], task["question"]))
            prompt = renderer.render(ChatRequest(messages))
            examples[task["database"]].append(Triplet(prompt.ids, response))
    return list(examples.values())


async def warm_start(args: argparse.Namespace) -> None:
    databases = examples_by_database(args.model, read_spider(args.data)[0])
    engine_class = load_plugin("engine", "torch")
    spec = EngineSpec(args.model, seed=args.seed, training=True)
    engine = engine_class(spec, engine_class.Options(learning_rate=5e-4))
    await engine.start()
    draw = random.Random(args.seed)
    for step in range(1, args.steps + 1):
        batch = [
            example
            for examples in draw.choices(databases, list(map(len, databases)), k=DATABASES_PER_STEP)
            for example in draw.sample(examples, min(QUESTIONS_PER_DATABASE, len(examples)))
        ]
        tokens = sum(len(example.response_ids) for example in batch)
        metrics = await engine.update(batch, lambda _, logprobs, __, n=tokens: -logprobs.sum() / n)
        print(f"step {step}/{args.steps}  loss {metrics['loss']:.3f}", file=sys.stderr)
    await engine.save(args.out)
    await engine.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    asyncio.run(warm_start(parser.parse_args()))
