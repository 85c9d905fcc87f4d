"""The rules for an algorithm. It trains a real run, on a model with four weights."""

import asyncio
import json
import math
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import agl
from agl.plugin import Rollout, capabilities, read_run
from agl_conformance._rules import NotApplicable, Subject, Suite, expect, expect_equal
from agl_conformance._suites.bandit import Bandit, Journal, journals, log_softmax

suite = Suite()

_PROMPT = agl.PromptTemplate("Task {id}")
_TRAIN, _VAL = [{"id": n} for n in range(6)], [{"id": n} for n in range(100, 104)]


def _ask(llm: agl.LLM, text: str) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Authorization": f"Bearer {llm.api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{llm.base_url}/chat/completions", body, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)["choices"][0]["message"]["content"].strip()


def _wants_b(task: dict[str, Any], llm: agl.LLM, prompt: agl.PromptTemplate = _PROMPT) -> float:
    return float(_ask(llm, prompt.format(**task)) == "b")


@dataclass(frozen=True)
class _Fitted:
    result: Any
    rollouts: list[Rollout]
    journal: Journal

    @property
    def trained_ids(self) -> set[str]:
        marked = {rollout.id for rollout in self.rollouts if rollout.trained}
        return marked | {triplet.rollout_id for triplet in self.journal.trained}


def _fit(
    subject: Subject, agent: Callable[..., float] = _wants_b, name: str = "run", **settings: Any
) -> _Fitted:
    model, run = f"bandit {subject.folder.name} {name}", subject.folder / name
    engine = f"{Bandit.__module__}:Bandit"
    fixed = {"algorithm": subject.name, "engine": engine, "model": model, "run": run}
    if _samples_by_itself(subject):
        del fixed["engine"]
        fixed["model"] = subject.kit.model(subject.folder / "model")  # type: ignore[union-attr]
    trainer = agl.Trainer(**subject.settings | {"steps": 2, "adapters": []} | settings | fixed)
    try:
        result = trainer.fit(agent, _TRAIN, _VAL)
        rollouts = [trajectory.rollout for trajectory in asyncio.run(read_run(run))]
        return _Fitted(result, rollouts, journals.get(model, Journal()))
    finally:
        journals.pop(model, None)


def _samples_by_itself(subject: Subject) -> bool:
    """Then its kit's `model(folder)` gives a model that replies a, b, c or d."""
    return issubclass(subject.plugin, capabilities.BringsEngine)


def _needs_gradients(subject: Subject) -> None:
    if _samples_by_itself(subject):
        raise NotApplicable("it brings its own engine, whose weights the suite cannot read")
    if subject.plugin.needs != "gradients":
        raise NotApplicable("it changes no weights")


@suite.rule(fix="Call `run.report` after each step, and stop at `run.steps`.", optional=True)
def steps(subject: Subject) -> None:
    """It takes the steps that were asked for."""
    expect_equal(_fit(subject, steps=3).result.step, 3, "the last step reported")


@suite.rule(fix="Call `run.account` with every rollout that `run.collect` returned.")
def accounting(subject: Subject) -> None:
    """Every rollout was trained on, or has a reason why not."""
    fitted = _fit(subject)
    for rollout in fitted.rollouts:
        known = rollout.mode != "train" or rollout.trained != bool(rollout.dropped)
        expect(known, f"a rollout of step {rollout.step} is neither trained on nor dropped")
    if subject.plugin.needs == "gradients" and not _samples_by_itself(subject):
        marked = {rollout.id for rollout in fitted.rollouts if rollout.trained}
        sent = {triplet.rollout_id for triplet in fitted.journal.trained}
        expect(marked == sent, "the rollouts marked as trained are not those that the engine got")


@suite.rule(fix="Leave out what `ScoredGroup.dropped` lists, and go on with the rest.")
def failures(subject: Subject) -> None:
    """A bad reward or a fault of the world neither stops the step nor counts as a zero."""

    def unreliable(task: dict[str, Any], llm: agl.LLM, prompt: Any = _PROMPT) -> float:
        letter = _ask(llm, prompt.format(**task))
        if letter == "c" and task in _TRAIN:
            raise agl.Retry("a scripted outage")
        return math.nan if letter == "d" and task in _TRAIN else float(letter == "b")

    fitted = _fit(subject, unreliable, attempts=1)
    failed = {rollout.id for rollout in fitted.rollouts if rollout.reward is None}
    expect(failed and fitted.trained_ids, "it ran too few rollouts, or trained on none")
    expect(not failed & fitted.trained_ids, "it trained on a rollout that has no reward")


@suite.rule(fix="Learn from the failures that agl.plugin.sides gives too: they rank lowest.")
def crashes(subject: Subject) -> None:
    """A reply that crashes the agent ends less likely than any wrong answer."""
    _needs_gradients(subject)

    def brittle(task: dict[str, Any], llm: agl.LLM) -> float:
        return {"a": 0.0, "b": 1.0, "c": 0.0}[_ask(llm, f"Task {task['id']}")]

    journal = _fit(subject, brittle, steps=5).journal
    if not journal.has_discouraged:
        raise NotApplicable("it only imitates, and makes no reply less likely")
    a, _, c, crash = map(math.exp, log_softmax(journal.logits))
    expect(crash < min(a, c), f"its probability is {crash:.3f}, and theirs {a:.3f} and {c:.3f}")


@suite.rule(fix="Report `run.validate` before the first step and after the last, and only that.")
def validation(subject: Subject) -> None:
    """It measures before and after, and never trains on the validation tasks."""
    fitted = _fit(subject)
    measured = {rollout.step for rollout in fitted.rollouts if rollout.mode == "val"}
    ends = {0, fitted.result.step}
    expect(ends <= measured and fitted.result.after, f"it validated at steps {sorted(measured)}")
    held_out = {rollout.id for rollout in fitted.rollouts if rollout.task in _VAL}
    expect(not held_out & fitted.trained_ids, "it trained on a validation task")


@suite.rule(fix="Train only on the triplets that `run.selects`.")
def agent_match(subject: Subject) -> None:
    """It trains the agents that --agent-match selects, and no others."""
    _needs_gradients(subject)

    def pair(task: dict[str, Any], llm: agl.LLM) -> float:
        with agl.agent("bystander"):
            _ask(llm, "Any letter")
        with agl.agent("chosen"):
            return _wants_b(task, llm)

    trained = _fit(subject, pair, agent_match="chosen").journal.trained
    expect_equal({triplet.agent for triplet in trained}, {"chosen"}, "the agents trained")


@suite.rule(fix="The engine descends on the loss: check the sign of the advantage.")
def learning(subject: Subject) -> None:
    """The rewarded reply becomes more likely."""
    _needs_gradients(subject)
    chance = math.exp(log_softmax(_fit(subject, steps=5).journal.logits)[1])
    expect(chance > 0.4, f"in five steps its probability went from 0.25 to {chance:.2f}")


@suite.rule(fix="Learn from `ScoredRollout.total`, which agl.plugin.ScoredGroup gives.")
def returns(subject: Subject) -> None:
    """Step rewards add up, so of two ways to the same outcome it learns the one that costs less."""
    _needs_gradients(subject)

    def costly(task: dict[str, Any], llm: agl.LLM) -> float:
        for _ in range(1 if _wants_b(task, llm) else 10):
            agl.emit_reward(-0.1)
        return 1.0

    chance = math.exp(log_softmax(_fit(subject, costly, steps=3).journal.logits)[1])
    expect(chance > 0.3, f"in three steps its probability went from 0.25 to {chance:.2f}")


@suite.rule(fix="Save the engine and your own state in `run.checkpoints`, and start from the last.")
def resuming(subject: Subject) -> None:
    """A run that is stopped and resumed ends as an unbroken one does."""
    _needs_gradients(subject)
    unbroken = _fit(subject, name="unbroken", steps=3).journal.logits
    _fit(subject, steps=2)
    resumed = _fit(subject, steps=3)
    again = {
        r.step for r in resumed.rollouts if r.id in {t.rollout_id for t in resumed.journal.trained}
    }
    expect(again <= {3}, f"resuming after step 2, it trained steps {sorted(again)}")
    expect(math.dist(resumed.journal.logits, unbroken) < 1e-6, "the weights differ")
