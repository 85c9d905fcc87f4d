"""verl's real trainer, on a local Ray and the CPU."""

import asyncio
import json
import subprocess

import pytest
import safetensors.torch
import services
import transformers
from harness import AGL, Stored, write_jsonl
from torch_harness import started

from agl_algorithm_rl._advantages import assemble
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_rl._policy_update import policy_update

pytestmark = pytest.mark.timeout(900)

LORA = {"lora_rank": 4, "lora.merge": True}
AGENT = """
from openai import OpenAI

def solve(task, llm):
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0)
    def ask(messages):
        reply = client.chat.completions.create(model=llm.model, messages=messages, max_tokens=5)
        return reply.choices[0].message.content or ""
    opening = [{"role": "user", "content": task["question"]}]
    text = ask(opening)
    more = [{"role": "assistant", "content": text}, {"role": "user", "content": "More."}]
    text += ask(opening + more)
    if len(text) % 2:  # a row of its own
        text += ask([{"role": "user", "content": "Again."}])
    return sum(map(ord, text)) % 97 / 97
"""


@pytest.fixture(scope="module")
def ray():
    with services.ray_cluster(cpus=6) as env:
        yield env


@pytest.fixture
def train(ray, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    write_jsonl(tmp_path / "train.jsonl", [{"question": f"Name {n} birds."} for n in range(2, 5)])
    write_jsonl(tmp_path / "val.jsonl", [{"question": "Name a fish."}])

    def run(model, steps, **settings):
        settings = {"tasks_per_step": 2, "group_size": 3, "max_prompt_tokens": 256} | settings
        command = [*AGL, "train", "agent.py:solve", "--algorithm=verl", "--run=run", "--json"]
        command += ["--train=train.jsonl", "--val=val.jsonl", f"--model={model}"]
        command += [f"--steps={steps}", "--set=max_response_tokens=8"]
        command += [f"--set={key}={value}" for key, value in settings.items()]
        done = subprocess.run(command, cwd=tmp_path, env=ray, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + (tmp_path / "run/run.log").read_text()
        assert json.loads(done.stdout)["step"] == steps
        stored = Stored(tmp_path / "run")
        for rollout in stored.rollouts:
            assert rollout.mode == "val" or rollout.trained != bool(rollout.dropped)
        return stored

    return run


def test_grpo_takes_the_gradient_that_our_own_grpo_takes(train, tiny, tmp_path):
    stored = train(tiny, 2, learning_rate=1e-2)
    load = transformers.AutoModelForCausalLM.from_pretrained
    before, after = (load(m).state_dict() for m in (tiny, tmp_path / "run/checkpoints/step-000002"))
    assert all((after[name] - before[name]).abs().max() > 0.008 for name in before)
    versions = {(t.rollout.step, c.policy_version) for t in stored.trajectories for c in t.triplets}
    assert versions == {(0, 0), (1, 0), (2, 1), (2, 2)}

    groups = {}
    for each in stored.trajectories:
        if each.rollout.notes.get("trained_at") == 1:
            groups.setdefault(each.rollout.group, []).append(each)
    batch = assemble(list(groups.values()), lambda _: True, GRPOOptions())

    async def our_step():
        async with started(tiny, lora=False) as engine:
            return await policy_update(engine, batch, GRPOOptions())

    ours, theirs = asyncio.run(our_step()), stored.metrics[1]
    advantages = [advantage for calls in batch.rollouts for _, advantage in calls]
    assert theirs["verl/critic/advantages/max"] == pytest.approx(max(advantages), abs=1e-4)
    assert theirs["verl/critic/advantages/min"] == pytest.approx(min(advantages), abs=1e-4)
    assert 0 <= theirs["logprob_gap"] < 1e-3
    assert theirs["loss"] == pytest.approx(ours["loss"], abs=1e-4)
    assert theirs["grad_norm"] == pytest.approx(ours["grad_norm"], rel=0.01)


def test_ppo_with_lora_overlaps_its_rollouts_and_resumes(train, tiny, tmp_path):
    settings = {"method": "ppo", "overlap": 1, "learning_rate": 1e-2}
    settings |= {f"verl.actor_rollout_ref.model.{k}": v for k, v in LORA.items()}
    train(tiny, 2, **settings)
    stored = train(tiny, 4, **settings)
    assert all("value_loss" in stored.metrics[step] for step in (1, 2, 3, 4))
    assert {r.reason for r in stored.rollouts} == {None}  # no call failed during a swap
    assert max(len(attempts) for attempts in stored.attempts) == 1
    lags = [
        each.rollout.notes["trained_at"] - 1 - call.policy_version
        for each in stored.trajectories
        for call in each.triplets
        if each.rollout.trained
    ]
    assert max(lags) > 0
    saved = tmp_path / "run/checkpoints/step-000004/adapter_model.safetensors"
    assert any(v.any() for k, v in safetensors.torch.load_file(saved).items() if "lora_B" in k)
    exported = subprocess.run([*AGL, "export", "run", "out"], cwd=tmp_path, capture_output=True)
    assert exported.returncode == 0, exported.stderr
