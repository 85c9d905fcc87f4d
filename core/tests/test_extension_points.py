"""What a plugin's author builds on: commands, rewards, loggers, narrow engines and a Run."""

import contextlib
import json
import math
import re

import pytest
from harness import BANDIT, ROOT, ask, fit_bandit, wants_b

import agl
from agl._cli import main
from agl._contracts import registry
from agl.plugin import Learner, open_run
from agl_conformance._cli import main as conformance
from agl_conformance._suites.bandit import Bandit, BanditLearner, journals, log_softmax


def sample(name):
    """A file from the manual."""
    for page in ROOT.glob("docs/**/*.md"):
        if found := re.search(rf"(?ms)^```python\n(# {name}\n.*?)^```", page.read_text()):
            return found[1]
    raise LookupError(name)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes a file from the manual into the current folder."""
    monkeypatch.chdir(tmp_path)
    return lambda name: (tmp_path / name).write_text(sample(name))


@pytest.mark.slow
def test_rloo_is_a_few_lines_that_conform_resume_validate_and_overlap(project, tmp_path, capsys):
    project("rloo.py")
    assert len(sample("rloo.py").splitlines()) < 30
    assert conformance(["algorithm", "rloo.py:RLOO"]) == 0, capsys.readouterr().out
    settings = {"algorithm": "rloo.py:RLOO", "overlap": 1, "val": [{"id": "held out"}]}
    fit_bandit(wants_b, tmp_path, steps=2, **settings)
    stored = fit_bandit(wants_b, tmp_path, steps=4, **settings)
    assert [step for step, values in stored.metrics.items() if "val_reward" in values] == [0, 2, 4]
    groups = [each for each in stored.rollouts if each.trained]
    first = [
        each for each in groups if (each.step, each.group) == (groups[0].step, groups[0].group)
    ]
    total = sum(each.reward for each in first)
    for each in first:
        (advantage,) = each.notes["advantages"].values()
        assert advantage == pytest.approx(each.reward - (total - each.reward) / 7)


def test_the_advantages_and_the_loss_are_settings_too(project, tmp_path):
    (tmp_path / "maths.py").write_text(
        "def backwards(returns): return [-r for r in returns]\n"
        "def too_few(returns): return [1.0]\n"
        "def flipped(logprobs, old, advantages): return logprobs * advantages\n"
    )
    for name, settings in {
        "a": {"advantages": "maths.py:backwards"},
        "b": {"loss": "maths.py:flipped"},
    }.items():
        fit_bandit(wants_b, tmp_path / name, **settings)
        logits = journals[f"bandit in {tmp_path / name}"].logits
        assert min(logits) == logits[1] < 0  # it learns to avoid b
    with pytest.raises(agl.AGLError, match="give a number for each"):
        fit_bandit(wants_b, tmp_path / "c", advantages="maths.py:too_few")


class RemoteLearner(BanditLearner):
    """No more than GRPO needs, and no tensors."""

    keep_reference, hidden_states = Learner.keep_reference, Learner.hidden_states

    async def step(self, triplets, loss, **_):
        value, gradients = json.loads(json.dumps(loss.gradients(await self.logprobs(triplets))))
        chances, total = [math.exp(each) for each in log_softmax(self._journal.logits)], [0.0] * 4
        for triplet, (gradient,) in zip(triplets, gradients, strict=True):
            for letter, chance in enumerate(chances):
                total[letter] += gradient * ((letter == triplet.response_ids[0]) - chance)
        pairs = zip(self._journal.logits, total, strict=True)
        self._journal.logits = [logit - 0.4 * slope / math.hypot(*total) for logit, slope in pairs]
        self._version += 1
        return {"loss": value}


class Remote(Bandit):
    def __init__(self, spec, options):
        super().__init__(spec, options)
        self.learner = RemoteLearner(journals[spec.model])


def test_an_engine_with_no_tensors_takes_the_same_steps(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.Remote", Remote, raising=False)
    for name, engine in (("near", BANDIT), ("far", "harness:Remote")):
        fit_bandit(wants_b, tmp_path / name, engine=engine, steps=3)
    near, far = (journals[f"bandit in {tmp_path / name}"].logits for name in ("near", "far"))
    assert far == pytest.approx(near, abs=1e-5) and far[1] > 0.5
    for settings, lacking in (
        ({"algorithm": "ppo"}, "hidden_states"),
        ({"kl_coef": 0.1}, "keep_reference"),
        ({"entropy_coef": 0.1}, "entropy_coef"),
    ):
        with pytest.raises(agl.UsageError, match=lacking):
            fit_bandit(wants_b, tmp_path / lacking, engine="harness:Remote", **settings)


async def test_a_run_can_be_built_in_a_test():
    async with open_run(
        lambda task, llm: len(ask(llm, task["q"])), [{"q": "Hi"}], adapters=[]
    ) as run:
        (group,) = await run.collect(1, run.train_tasks, 3, 1.0)
    assert [len(each.triplets) for each in group] == [1, 1, 1]
    assert group[0].calls[0].model_call["messages"][0]["content"] == "Hi"


def test_a_reward_and_a_logger_from_the_manual_work_by_their_file(project, tmp_path):
    project("brevity.py"), project("csv_logger.py")
    rewards = [
        {"use": "agent"},
        {"use": "brevity.py:Brevity", "weight": 0.5, "settings": {"limit": 4}},
    ]
    stored = fit_bandit(wants_b, tmp_path, rewards=rewards, log_to="csv_logger.py:CSVLogger")
    assert {each.earnings.parts["Brevity"] for each in stored.rollouts} == {0.75}
    rows = (tmp_path / "run/metrics.csv").read_text().splitlines()
    assert f"2,reward,{stored.metrics[2]['reward']}" in rows


def test_an_engine_an_executor_and_a_store_from_the_manual_work(project, tmp_path):
    project("coin.py"), project("task_executor.py"), project("counting_store.py")
    settings = {"engine": "coin.py:Coin", "executor": "task_executor.py:TaskExecutor"}
    trainer = agl.Trainer(model="coin", adapters=[], **settings)
    tasks = [{"id": n} for n in range(40)]
    result = trainer.evaluate(lambda task, llm: float(ask(llm, "?") == "no"), tasks)
    assert result.succeeded == 40 and 0.2 < result.mean_reward < 0.8
    url = "url=counting:///{folder}/store.db"
    assert (
        conformance(["store", "counting_store.py:CountingStore", "--set", url, "--rule", "notes"])
        == 0
    )


@pytest.mark.parametrize("kind", ["sampler", "learner"])
def test_a_sampler_and_a_learner_from_the_manual_conform_and_train(
    kind, project, tiny, tmp_path, capsys
):
    project("plain_sampler.py"), project("plain_learner.py")
    assert len(sample(f"plain_{kind}.py").splitlines()) < 150
    engine = f"plain_{kind}.py:Engine"
    assert conformance([kind, engine, "--set", f"model={tiny}"]) == 0, capsys.readouterr().out
    settings = {"engine": engine, "model": tiny, "max_tokens": 2, "tasks_per_step": 2}
    stored = fit_bandit(lambda task, llm: sum(map(ord, ask(llm, "Hi"))), tmp_path, **settings)
    assert stored.metrics[2]["trained"] and stored.metrics[2]["logprob_gap"] < 0.02


def test_a_plugin_adds_a_command_and_a_broken_one_stops_no_other(
    project, tmp_path, monkeypatch, capsys
):
    project("best.py")
    monkeypatch.syspath_prepend(tmp_path)
    commands = registry.registry().targets["command"]
    monkeypatch.setitem(commands, "best", "best:Best")
    monkeypatch.setitem(commands, "broken", "absent:Broken")
    fit_bandit(wants_b, tmp_path)
    assert main(["best", "run"]) == 0 and capsys.readouterr().out.startswith("1.0 ")
    with contextlib.suppress(SystemExit):
        main(["--help"])
    assert "rollout with the highest reward" in capsys.readouterr().out
    assert main(["broken"]) == 2 and "fails to import" in capsys.readouterr().err
