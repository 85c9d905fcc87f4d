"""Each diagnosis fires on a run that is broken in its way, in the status and in the log."""

import dataclasses
import random
import sys

import pytest
from harness import ask, fit_bandit, summary, wants_b

from agl._cli.output import format_training
from agl_conformance._suites.bandit import Bandit


def diagnosed(folder):
    findings = summary(folder / "run")["diagnosis"]
    for each in findings:
        assert any(map(str.isdigit, each["evidence"])) and each["advice"]
        assert f"Diagnosis {each['name']}: " in (folder / "run/run.log").read_text()
    return {each["name"] for each in findings}


def noise(task, llm):
    return random.Random(ask(llm, "Hi") + str(task)).random()


def fit_tiny(agent, folder, model, **settings):
    settings = {"engine": "torch", "model": model, "precision": "float32", "lora": False} | settings
    return fit_bandit(agent, folder, **{"max_tokens": 2, "save_every": 99} | settings)


def test_none_fires_on_a_run_that_learns(tmp_path):
    stored = fit_bandit(wants_b, tmp_path, val=[{"id": 9}], steps=14, val_every=3)
    assert stored.metrics[14]["reward"] > 0.9
    assert "Diagnosis" not in (tmp_path / "run/run.log").read_text()
    assert diagnosed(tmp_path) == set()


def test_equal_rewards(tmp_path):
    fit_bandit(wants_b, tmp_path, [{"wanted": "z"}] * 4, steps=3)
    assert diagnosed(tmp_path) == {"equal_rewards"}


@pytest.mark.parametrize(("count", "found"), [(32, set()), (152, {"wasted"})])
def test_wasted(tmp_path, count, found):
    """One task in four has anything to teach, which is no finding until many have been tried."""
    tasks = [{"id": n, "wanted": "z" if n % 4 else "b"} for n in range(count)]
    fit_bandit(wants_b, tmp_path, tasks, tasks_per_step=count, group_size=4, steps=1)
    assert diagnosed(tmp_path) == found


class Wordy(Bandit):
    """In place of "a" it names every letter, until it is cut off."""

    async def complete(self, request):
        completion = await super().complete(request)
        if (choice := completion.choices[0]).message["content"] == "a":
            message = {"role": "assistant", "content": "a or b or c or d or \x1b"}
            completion.choices[0] = dataclasses.replace(
                choice, message=message, finish_reason="length"
            )
        return completion


def test_stalled_quotes_the_reply_that_games_partial_credit(tmp_path, monkeypatch):
    def lenient(task, llm):
        return 0.5 * (" or " in ask(llm, "Pick a letter."))

    monkeypatch.setitem(sys.modules, "wordy", sys.modules[__name__])
    fit_bandit(lenient, tmp_path, engine="wordy:Wordy", steps=10, temperature=0.4, group_size=4)
    assert diagnosed(tmp_path) == {"stalled"}
    (finding,) = summary(tmp_path / "run")["diagnosis"]
    assert "stalled at 0.5" in finding["evidence"]
    assert "'a or b or c or d or \\x1b'" in finding["evidence"]


class Forgetful(Bandit):
    """It calls a tool beside its letter, and after `sound_steps` writes only a broken call."""

    sound_steps = 1

    async def complete(self, request):
        completion = await super().complete(request)
        choice = completion.choices[0]
        if self.learner.version() < self.sound_steps:
            call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
            changes = {"message": choice.message | {"tool_calls": [call]}}
        else:
            changes = {"message": choice.message | {"content": "<tool_call>{"}, "unparsed": True}
        completion.choices[0] = dataclasses.replace(choice, **changes)
        return completion


@pytest.mark.parametrize(
    ("sound_steps", "finding"), [(1, "broken_tool_calls"), (0, "equal_rewards")]
)
def test_training_is_blamed_only_for_calls_that_once_parsed(
    sound_steps, finding, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "forgetful", sys.modules[__name__])
    monkeypatch.setattr(Forgetful, "sound_steps", sound_steps)
    fit_bandit(wants_b, tmp_path, engine="forgetful:Forgetful", steps=7)
    assert diagnosed(tmp_path) == {finding}


def test_cut_off(tiny, tmp_path):
    fit_tiny(lambda task, llm: 0 * noise(task, llm), tmp_path / "a", tiny, steps=1)
    assert diagnosed(tmp_path / "a") == {"cut_off"}
    fit_tiny(noise, tmp_path / "b", tiny, steps=1)
    assert not diagnosed(tmp_path / "b")  # it has something to learn from, so it may yet


def test_kl_spike(tiny, tmp_path):
    fit_tiny(noise, tmp_path, tiny, steps=1, learning_rate=0.3)
    assert "kl_spike" in diagnosed(tmp_path)


def test_entropy_collapse(tmp_path):
    def crowded(task, llm):
        """The first letter pays less at every step, so the policy grows sure and gains nothing."""
        steps = len((tmp_path / "run/run.log").read_text().split("INFO step"))
        return float(ask(llm, "Hi") == "a") - 0.1 * steps

    fit_bandit(crowded, tmp_path, steps=18, temperature=1.0, max_idle_steps=99, group_size=16)
    assert "entropy_collapse" in diagnosed(tmp_path)


class Drifting(Bandit):
    """Its sampler is hotter than its trainer takes it to be."""

    async def complete(self, request):
        return await super().complete(dataclasses.replace(request, temperature=1.3))


def test_disagreement(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "drifting", sys.modules[__name__])
    fit_bandit(wants_b, tmp_path, engine="drifting:Drifting", steps=5, max_logprob_gap=1)
    assert diagnosed(tmp_path) == {"disagreement"}


def test_overfitting(tmp_path):
    val = [{"wanted": "a", "id": n} for n in range(60)]
    stored = fit_bandit(wants_b, tmp_path, val=val, steps=8, val_temperature=1.0)
    assert diagnosed(tmp_path) == {"overfitting"}
    assert "no better than the start. No checkpoint beat" in format_training(stored.result, [])


def test_the_summary_points_to_the_best_checkpoint(tmp_path):
    scores = iter([0.5, 0.9, 0.5])

    def agent(task, llm):
        return wants_b(task, llm) if task else next(scores)

    summary = format_training(fit_bandit(agent, tmp_path, val=[{}], val_every=1).result, [])
    assert "no better than the start" in summary and f"--model {tmp_path}/run@1" in summary


class Calculating(Bandit):
    """In place of any letter but "b", it calls the tool."""

    async def complete(self, request):
        completion = await super().complete(request)
        if (choice := completion.choices[0]).message["content"] != "b":
            call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
            completion.choices[0] = dataclasses.replace(choice, message=message)
        return completion


def test_abandoned_tool(tmp_path):
    def solve(task, llm):
        tools = [{"type": "function", "function": {"name": name}} for name in ("add", "unused")]
        return float(ask(llm, "Pick.", tools=tools) == "b")

    val = [{"id": 10 + n} for n in range(8)]
    fit_bandit(solve, tmp_path, val=val, engine=f"{__name__}:Calculating", steps=13, group_size=4)
    assert diagnosed(tmp_path) == {"abandoned_tool"}
    assert "'add'" in summary(tmp_path / "run")["diagnosis"][0]["evidence"]


def test_same_reply(tmp_path):
    """Three answers in four are "b", and it learns to say nothing else."""
    tasks = [{"id": n, "wanted": "b" if n % 4 else "z"} for n in range(4)]
    fit_bandit(wants_b, tmp_path, tasks, steps=15, group_size=4, temperature=1)
    assert diagnosed(tmp_path) == {"same_reply"}


@pytest.mark.parametrize(("weight", "found"), [(0.2, {"falling_part"}), (-0.2, set())])
def test_falling_part(tmp_path, weight, found):
    """A part with a negative weight is a cost, which ought to fall."""
    (tmp_path / "parts.py").write_text(
        "def right(task, messages): return float(messages[-1]['content'] != 'b')"
    )
    parts = [{"use": "agent"}, {"use": f"{tmp_path}/parts.py:right", "weight": weight}]
    fit_bandit(wants_b, tmp_path, steps=9, rewards=parts)
    assert diagnosed(tmp_path) == found


def test_a_run_that_solves_its_tasks_ends_well_and_warns_of_nothing(tmp_path):
    settings = {"steps": 99, "max_idle_steps": 2, "group_size": 4, "val": [{"id": 9}]}
    result = fit_bandit(wants_b, tmp_path, [{"id": 0}, {"id": 1}], **settings).result
    log = (tmp_path / "run/run.log").read_text()
    assert result.step < 99 and result.after and "solves its training tasks" in log
    assert "WARNING" not in log
