"""Probing, refilling and choosing tasks, on a model that says a, b, c or d."""

import json
import random
from collections import Counter, defaultdict
from statistics import fmean

import pytest
from harness import ask, fit_bandit, played, wants_b

import agl
from agl_algorithm_rl import _task_chooser
from agl_algorithm_rl._options import RefillOptions
from agl_algorithm_rl._task_chooser import TaskChooser
from agl_algorithm_rl._task_sampler import TaskSampler
from agl_algorithm_rl._trainer_state import TrainerState
from agl_conformance._suites.bandit import BanditSampler

# No reply earns anything on three tasks in four.
TASKS = [{"id": n, "wanted": "z" if n % 4 else "abcd"[n // 4 % 4]} for n in range(96)]
SETTINGS = {"tasks_per_step": 2, "group_size": 12, "probe_size": 6, "refill": 16}


def groups_of(stored):
    groups = defaultdict(list)
    for each in stored.rollouts:
        groups[each.step, each.group].append(each)
    return groups


@pytest.mark.parametrize("overlap", [0, 1])
def test_each_step_is_refilled_and_an_equal_probe_ends_its_group(tmp_path, overlap):
    stored = fit_bandit(wants_b, tmp_path, TASKS, steps=3, overlap=overlap, **SETTINGS)
    trained = Counter()
    for group in groups_of(stored).values():
        assert len({each.task["id"] for each in group}) == 1
        assert len({each.sampling.seed for each in group}) == len(group)
        assert len(group) == (12 if len({each.reward for each in group[:6]}) > 1 else 6)
        assert all(each.trained != bool(each.dropped) for each in group)
        trained[group[0].notes.get("trained_at")] += 1
    assert min(trained[step] for step in (1, 2, 3)) >= 2
    wasted = sum(metrics.get("wasted_tokens", 0) for metrics in stored.metrics.values())
    assert wasted == sum(each.dropped == "equal_rewards" for each in stored.rollouts) > 0


class Scripted:
    """A run whose rollouts succeed by chance, and end at an equal probe as a real run's do."""

    seed, steps, lowest_return = 0, 10**6, 0.0
    given, step_seconds = frozenset({"temperature"}), None
    train_tasks = [{"n": n} for n in range(500)]  # noqa: RUF012

    def __init__(self, chance):
        self._draws, self._chance = random.Random(0), chance
        self._rollouts = [played(float(won), "a", n) for won in (0, 1) for n in range(8)]

    def selects(self, call):
        return True

    async def collect(self, step, tasks, size, temperature, probe):
        groups = [[self._draws.random() < self._chance for _ in range(size)] for _ in tasks]
        groups = [each if len(set(each[:probe])) > 1 else each[:probe] for each in groups]
        return [[self._rollouts[8 * won + n] for n, won in enumerate(each)] for each in groups]


@pytest.mark.parametrize(("chance", "overlap"), [(0.1, 0), (0.9, 0), (0.1, 1)])
async def test_the_reward_is_unbiased_with_the_probe_on(chance, overlap):
    options = RefillOptions(overlap=overlap, choose_tasks=False, tasks_per_step=4)
    supply, rewards = TaskSampler(Scripted(chance), TrainerState(), options, options), []
    for _ in range(600):
        await supply.take()
        rewards.append(supply.metrics()["reward"])
    await supply.cancel()
    assert fmean(rewards) == pytest.approx(chance, abs=0.006)  # three standard errors


def test_groups_of_loopers_are_replaced_and_their_tasks_are_not_favoured(tmp_path):
    def solve(task, llm):
        while task["wanted"] == "z":
            ask(llm, "Again.")
        return wants_b(task, llm)

    stored = fit_bandit(solve, tmp_path, TASKS, steps=2, max_calls=1, **SETTINGS)
    assert min(stored.metrics[step]["trained"] for step in (1, 2)) >= 2 * 12
    state = json.loads((tmp_path / "run/checkpoints/step-000002/checkpoint.json").read_text())
    assert not any(varied for index, varied in state["state"]["recent"] if index % 4)


def test_refilling_stops_at_its_cap_and_does_not_replace_what_the_world_broke(tmp_path):
    hopeless, settings = [{"id": n, "wanted": "z"} for n in range(40)], SETTINGS | {"refill": 3}
    assert len(groups_of(fit_bandit(wants_b, tmp_path / "a", hopeless, steps=1, **settings))) == 6

    with pytest.raises(agl.AGLError, match="24 agent_error"):
        fit_bandit(lambda task: 1 / 0, tmp_path / "b", hopeless, steps=1, attempts=1, **settings)


def test_a_resumed_run_chooses_the_same_tasks_and_skips_most_hopeless_ones(tmp_path):
    def tried(stored):
        return [(key, group[0].task["id"], len(group)) for key, group in groups_of(stored).items()]

    settings = SETTINGS | {"choose_tasks": True, "group_size": 8}
    whole = tried(fit_bandit(wants_b, tmp_path / "whole", TASKS, steps=6, **settings))
    fit_bandit(wants_b, tmp_path / "parts", TASKS, steps=3, **settings)
    assert tried(fit_bandit(wants_b, tmp_path / "parts", TASKS, steps=6, **settings)) == whole
    assert fmean(id % 4 == 0 for (step, _), id, _ in whole if step > 3) > 0.4


def test_a_task_is_judged_by_its_own_record_and_by_its_words_and_never_given_up():
    tasks = [{"q": f"{'join tables' if n % 2 else 'count rows'} {n}"} for n in range(60)]
    chooser = TaskChooser(tasks, TrainerState())
    assert chooser.chance(51) == 1
    for index in range(40):
        chooser.note(index, varied=index % 2 == 0)
    assert (chooser.chance(50), chooser.chance(51)) == (1, 0.1)
    chooser.note(50, varied=False)
    assert chooser.chance(50) <= 0.5
    chooser.note(50, varied=True)
    assert chooser.chance(50) > 0.5


def test_neighbours_come_from_nearby_rows_and_each_epoch_is_whole():
    drawn = TrainerState().draw(256, 256, 0, neighbours=4)
    assert sorted(drawn) == list(range(256)) != drawn
    assert all(max(drawn[n : n + 4]) - min(drawn[n : n + 4]) < 32 for n in range(0, 256, 4))


def test_under_overlap_every_step_checks_the_gap_to_the_sampler(tmp_path, monkeypatch):
    settings = {"overlap": 2, "steps": 6, "refill": 1, "choose_tasks": False, "tasks_per_step": 2}
    tasks = [{"id": n, "wanted": "abcd"[n % 4]} for n in range(12)]
    metrics = fit_bandit(wants_b, tmp_path / "sound", tasks, **settings).metrics
    assert all(m["logprob_gap"] < 1e-6 for m in metrics.values() if m.get("trained"))
    assert any(m.get("staleness", 0) >= 1 for m in metrics.values())

    sample = BanditSampler.sample

    async def drifting(self, request):
        answer = await sample(self, request)
        if not request.conversation:  # only the calls that are made for the check
            answer[0].logprobs[0] -= 1
        return answer

    monkeypatch.setattr(BanditSampler, "sample", drifting)
    with pytest.raises(agl.AGLError, match=r"disagree by 1\.000"):
        fit_bandit(wants_b, tmp_path / "drifting", tasks, **settings)


def test_the_work_of_choosing_does_not_grow_with_the_steps(monkeypatch):
    read = []
    monkeypatch.setattr(
        _task_chooser,
        "_words",
        lambda task, real=_task_chooser._words: read.append(1) or real(task),
    )
    chooser = TaskChooser([{"q": f"task {n}"} for n in range(1200)], position := TrainerState())
    for index in range(1200):
        chooser.note(index, varied=index % 3 == 0)
        index % 100 or chooser.chance(index)
    assert len(read) <= 1200 and len(position.recent) == 512
