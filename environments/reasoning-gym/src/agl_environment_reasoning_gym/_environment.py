"""`--env reasoning-gym:NAME`: one question, one reply, and the dataset's own score."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Any

import openai
from pydantic import Field
from reasoning_gym.utils import SYSTEM_PROMPTS

import agl
from agl.plugin import EnvironmentArgs, Split
from agl_environment_reasoning_gym._datasets import create, score

logger = logging.getLogger("agl")

# Task i comes from seed + i, so seeds that are close give the same tasks.
_SEEDS: dict[Split, int] = {"train": 1, "val": 10**9}


class _Args(EnvironmentArgs):
    system: str = SYSTEM_PROMPTS["simple"]
    train_size: int = Field(default=4000, ge=1, le=10**8)
    val_size: int = Field(default=200, ge=1, le=10**8)


class ReasoningGym:
    conformance = "agl_environment_reasoning_gym._conformance"

    def __init__(self, name: str, args: dict[str, Any]) -> None:
        config = {key: value for key, value in args.items() if key not in _Args.model_fields}
        self._name = name
        self._args = _Args.read({key: args[key] for key in args.keys() - config.keys()})
        sizes = {"train": self._args.train_size, "val": self._args.val_size}
        self._datasets = {
            split: create(name, config, seed, sizes[split]) for split, seed in _SEEDS.items()
        }
        self._tasks: dict[Split, list[dict[str, Any]]] = {}
        self._lock = threading.Lock()
        # A later release may have a scorer that runs replies, and is not on the list.
        score(name, self._datasets["val"], self._datasets["val"][0], "[1 + 1]")

    def tasks(self, split: Split) -> list[dict[str, Any]]:
        if split not in self._tasks:
            self._tasks[split] = self._generate(split)
        return self._tasks[split]

    def agent(self, reward: Callable[..., Any] | None) -> Callable[..., Any]:
        if reward:
            raise agl.UsageError("reasoning-gym has its own scorer: leave --reward out")
        system = [{"role": "system", "content": self._args.system}] if self._args.system else []

        def answer(task: dict[str, Any], llm: agl.LLM) -> float:
            entry = self._entry(task)
            messages: list[Any] = [*system, {"role": "user", "content": entry["question"]}]
            chat = _client(llm.base_url).with_options(api_key=llm.api_key).chat
            reply = chat.completions.create(model=llm.model, messages=messages).choices[0].message
            return score(self._name, self._datasets[task["split"]], entry, reply.content or "")

        return answer

    def _generate(self, split: Split) -> list[dict[str, Any]]:
        """Each question once. Small generators repeat themselves, within a split and across."""
        dataset, tasks = self._datasets[split], []
        seen = {task["question"] for task in self.tasks("val")} if split == "train" else set()
        if split == "train":
            logger.info("Generating %d tasks (env_args.train_size)", len(dataset))
        for index in range(len(dataset)):
            try:
                entry = dataset[index]
            except ValueError:  # some generators give up on a seed
                continue
            if (question := entry["question"]) not in seen:
                seen.add(question)
                tasks.append(
                    {
                        "question": question,
                        "answer": entry["answer"],
                        "split": split,
                        "index": index,
                    }
                )
        if not tasks:
            raise agl.UsageError(
                f"reasoning-gym:{self._name} has too few distinct tasks to hold "
                f"{self._args.val_size} out: lower env_args.val_size, or make it harder"
            )
        return tasks

    def _entry(self, task: dict[str, Any]) -> dict[str, Any]:
        """Generates it again: a scorer needs metadata whose types JSON would change."""
        if task.get("split") not in self._datasets or "index" not in task:
            raise ValueError("reasoning-gym scores only its own tasks: leave out the data files")
        with self._lock:
            entry = self._datasets[task["split"]][task["index"]]
        if entry["question"] != task["question"]:
            raise ValueError(
                "this runner generates another task than the trainer did: give both the same "
                "env_args and the same release of reasoning-gym"
            )
        return entry


@functools.cache
def _client(base_url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=base_url, api_key="unset")
