"""The fixed work of train_step.py: a model that never stops early, and texts of exact lengths."""

import contextlib
import json
import random
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

# Tokens in the prompt and in each reply, and the turns.
CASES = {"single_turn": (400, 40, 1), "four_turn": (400, 40, 4), "long_reply": (60, 256, 1)}
TOOL_TOKENS = 100
_NEVER = "<jupyter_script>"  # a token of SmolLM2's that it does not write


def endless_model(name: str, folder: Path) -> Any:
    """Saves a copy whose replies all run to their limit. Returns its tokenizer."""
    transformers.utils.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, eos_token=_NEVER)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    # The template's end of turn stops a reply too, so it becomes as unlikely as that token.
    head, end = model.lm_head.weight.detach().clone(), tokenizer.convert_tokens_to_ids("<|im_end|>")
    head[end] = head[tokenizer.eos_token_id]
    model.lm_head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(head), False
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _questions(spider: Path | None) -> Iterator[str]:
    """Each with its database's tables. No two share a database."""
    if not spider:
        for draws in map(random.Random, range(1000)):
            words = ["name", "year", "city", "price", "owner", "size", "code", "rank", "score"]
            tables = (
                f"CREATE TABLE t{draws.randrange(99)} ({', '.join(draws.sample(words, 6))})"
                for _ in range(9)
            )
            yield f"List each {draws.choice(words)}.\n" + "\n".join(tables)
        return
    rows = json.loads((spider / "train_spider.json").read_text(encoding="utf-8"))
    for name, question in {row["db_id"]: row["question"] for row in rows}.items():
        path = (spider / "database" / name / f"{name}.sqlite").resolve()
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
            tables = [sql for (sql,) in db.execute("SELECT sql FROM sqlite_master") if sql]
        yield f"{question}\n" + " ".join(" ".join(tables).split())


def tasks(case: str, tokenizer: Any, count: int, spider: Path | None) -> list[dict[str, Any]]:
    prompt_tokens, reply_tokens, turns = CASES[case]
    empty = [{"role": "user", "content": ""}]
    frame = len(tokenizer.apply_chat_template(empty, add_generation_prompt=True)["input_ids"])

    def cut(text: str, tokens: int) -> str:
        return tokenizer.decode((tokenizer.encode(f"{text} ") * 40)[:tokens])

    made = []
    for text, draws in zip(_questions(spider), map(random.Random, range(count)), strict=False):
        outputs = (f"Rows: {draws.sample(range(999), 30)}" for _ in range(turns - 1))
        task = {"prompt": cut(text, prompt_tokens - frame), "reply_tokens": reply_tokens}
        made.append(task | {"tool_outputs": [cut(each, TOOL_TOKENS) for each in outputs]})
    return made
