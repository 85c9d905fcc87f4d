"""Builds Reasoning Gym's datasets, and scores a reply with one. Refuses those that are unsafe."""

import dataclasses
import difflib
from typing import Any

from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import DATASETS, create_dataset
from reasoning_gym.utils import extract_answer

import agl
from agl_environment_reasoning_gym._guard import RunsCode, no_code

_EVAL = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_SYMPY = ("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24")
_UNREPEATABLE = ("isomorphic_strings", "list_functions", "ransom_note")
_RUNS_REPLY = "its scorer runs the model's reply as Python code"
REFUSED = {
    **dict.fromkeys((*_EVAL, *_SYMPY, "simple_integration"), _RUNS_REPLY),
    **dict.fromkeys(_UNREPEATABLE, "one seed gives other tasks in each process"),
    "complex_arithmetic": 'its scorer gives full marks to the reply "nan"',
    "game_of_life_halting": "its scorer gives full marks to any reply",
    "codeio": "it runs model-written programs to make its tasks",
    "composite": "it may hold any other dataset",
}


def create(name: str, config: dict[str, Any], seed: int, size: int) -> ProceduralDataset:
    if name in REFUSED:
        raise agl.UsageError(f"reasoning-gym:{name} is refused: {REFUSED[name]}")
    if name not in DATASETS:
        allowed = sorted(DATASETS.keys() - REFUSED.keys())
        names = ", ".join(difflib.get_close_matches(name, allowed) or allowed)
        raise agl.UsageError(f"reasoning-gym has no dataset {name!r}: choose from {names}")
    known = {field.name for field in dataclasses.fields(DATASETS[name][1])} - {"seed", "size"}
    for key in config.keys() - known:
        own = ", ".join(sorted(known))
        raise agl.UsageError(
            f"unknown env_args.{key}: choose from system, train_size, val_size, {own}"
        )
    try:
        return create_dataset(name, **config, seed=seed, size=size)
    except (AssertionError, TypeError, ValueError) as error:
        raise agl.UsageError(f"reasoning-gym:{name} refuses its env_args: {error}") from None


def score(name: str, dataset: ProceduralDataset, entry: dict[str, Any], reply: str) -> float:
    """Scores what the last <answer> tags hold, or without them the whole reply."""
    answer = extract_answer(reply)
    # Two scorers evaluate the generator's own text.
    own = [each for each in (entry["answer"], *entry["metadata"].values()) if isinstance(each, str)]
    try:
        with no_code(own):
            return float(dataset.score_answer(reply.strip() if answer is None else answer, entry))
    except RunsCode:
        raise agl.UsageError(f"reasoning-gym:{name} is refused: {_RUNS_REPLY}") from None
    except Exception as error:  # some scorers raise on an answer that they cannot parse
        agl.emit_exception(error)
        return 0.0
