"""`--env reasoning-gym`, on the library itself."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from harness import Stored, run_agl, vllm_reply

import agl
from agl.plugin import load_plugin

pytestmark = pytest.mark.slow  # the library takes seconds to import


@pytest.fixture(scope="module")
def datasets():
    from agl_environment_reasoning_gym import _datasets

    return _datasets


def programs(mark):
    """Replies that create the file if they are run, in the shapes that scorers look for."""
    code = f"__import__('pathlib').Path({str(mark)!r}).touch()"
    shapes = (
        "{}",
        "[{}]",
        "[[{}]]",
        '["{}"]',
        '{{"a": {}}}',
        "1 + ({} or 0)",
        "x = {}",
        "{}\n" * 2,
    )
    return [shape.replace("{{", "{").replace("}}", "}").replace("{}", code) for shape in shapes]


def test_no_allowed_scorer_runs_a_reply_and_each_pays_for_its_answer(datasets, tmp_path):
    allowed, mark = sorted(datasets.DATASETS.keys() - datasets.REFUSED.keys()), tmp_path / "ran"
    assert len(allowed) > 80
    for name in allowed:
        dataset = datasets.create(name, {}, 1, 1)
        entry = dataset[0]
        for code in programs(mark):
            with contextlib.suppress(Exception):
                dataset.score_answer(code, entry)  # even without the guard
            assert datasets.score(name, dataset, entry, f"<answer>{code}</answer>") < 1, name
        assert not mark.exists(), name
        assert datasets.score(name, dataset, entry, "nan") < 1, name
        if entry["answer"] is not None:
            reply = f"So: <answer>{entry['answer']}</answer>"
            assert datasets.score(name, dataset, entry, reply) == 1, name


def test_the_guard_alone_stops_each_scorer_that_does_run_replies(datasets, tmp_path, monkeypatch):
    """As it would one that a later release adds."""
    unsafe = [name for name, why in datasets.REFUSED.items() if "as Python code" in why]
    monkeypatch.setattr(datasets, "REFUSED", {})
    assert len(unsafe) == 9
    for name in unsafe:
        dataset = datasets.create(name, {}, 1, 1)
        entry, (code, *_) = dataset[0], programs(mark := tmp_path / name)
        with pytest.raises(agl.UsageError, match="runs the model's reply"):
            datasets.score(name, dataset, entry, code)
        assert not mark.exists(), name
        dataset.score_answer(code, entry)
        assert mark.exists(), name
        with pytest.raises(agl.UsageError, match=f"{name} is refused"):
            load_plugin("environment", "reasoning-gym")(name, {})


def test_each_allowed_dataset_gives_the_same_tasks_in_another_process():
    code = """
import json
from agl_environment_reasoning_gym._datasets import DATASETS, REFUSED, create
made = {name: create(name, {}, 1, 1) for name in DATASETS.keys() - REFUSED.keys()}
print("\\n" + json.dumps({name: [task["question"] for task in d] for name, d in made.items()}))
"""
    first, second = (
        json.loads(
            subprocess.check_output(
                [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
            ).splitlines()[-1]
        )
        for seed in "12"
    )
    assert [name for name in first if first[name] != second[name]] == []


def test_a_small_generator_never_trains_on_a_held_out_question():
    args = {"max_terms": 2, "max_digits": 1, "train_size": 500, "val_size": 50}
    environment = load_plugin("environment", "reasoning-gym")("chain_sum", args)
    train, val = ([t["question"] for t in environment.tasks(each)] for each in ("train", "val"))
    assert len({*train, *val}) == len(train) + len(val) <= 200 and len(train) > 100


def test_the_answer_in_tags_is_scored(server, tmp_path):
    def add(body):
        terms = body["messages"][-1]["content"].partition(":")[2].replace("- ", "-").split()
        total = sum(int(term) for term in terms if term not in "+=")
        return vllm_reply(body, f"<answer>0.5</answer> No, <answer>{total}</answer>")

    server.script = add
    settings = {"model": "m", "endpoint": server.url, "run": tmp_path, "executor": "inline"}
    trainer = agl.Trainer(env="reasoning-gym:chain_sum", env_args={"val_size": 5}, **settings)
    assert trainer.evaluate().mean_reward == 1 and len(Stored(tmp_path).triplets) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["reasoning-gym:countdown"], "countdown is refused: its scorer runs"),
        (["reasoning-gym:chainsum"], "choose from chain_sum"),
        (["reasoning-gym:chain_sum", "--set", "env_args.terms=2"], "max_terms"),
        (["reasoning-gym:chain_sum", "--set", "env_args.min_terms=0"], "must be positive"),
    ],
)
def test_a_mistake_is_named(flags, message):
    done = run_agl("eval", "--model", "m", "--env", *flags)
    assert done.returncode == 2 and message in done.stderr
