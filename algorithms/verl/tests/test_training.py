"""verl's real trainer, on a local Ray and the CPU."""

import asyncio
import contextlib
import json
import subprocess
import time

import psutil
import pytest
import safetensors.torch
import services
import torch
import transformers
from harness import AGL, Stored, write_jsonl
from torch_harness import started

from agl_algorithm_rl import _credit
from agl_algorithm_rl._advantages import assemble
from agl_algorithm_rl._options import GRPOOptions
from agl_algorithm_rl._policy_update import policy_update

pytestmark = pytest.mark.timeout(900)

LORA = {"lora_rank": 4, "lora.merge": True}
AGENT = """
import agl
from openai import OpenAI

def solve(task, llm):
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0)
    def ask(messages):
        reply = client.chat.completions.create(model=llm.model, messages=messages, max_tokens=5)
        return reply.choices[0].message.content or ""
    opening = [{"role": "user", "content": task["question"]}]
    text = ask(opening)
    agl.emit_reward(len(text) / 10)
    more = [{"role": "assistant", "content": text}, {"role": "user", "content": "More."}]
    text += ask(opening + more)
    if len(text) % 2:  # a row of its own
        text += ask([{"role": "user", "content": "Again."}])
    return sum(map(ord, text)) % 97 / 97
"""


@pytest.fixture(scope="module")
def ray(request):
    nodes, devices = getattr(request, "param", (2, 1))
    with services.ray_cluster(
        cpus=5 + 3 * devices, nodes=nodes, resources={"verl_cpu": devices}
    ) as env:
        yield env


@pytest.fixture
def command(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    rows = [{"question": f"Name {n} birds.", "reply": "No."} for n in range(2, 5)]
    write_jsonl(tmp_path / "train.jsonl", rows)
    write_jsonl(tmp_path / "val.jsonl", [{"question": "Name a fish."}])

    def build(model, steps, **settings):
        settings = {"tasks_per_step": 2, "group_size": 3, "max_prompt_tokens": 256} | settings
        words = [*AGL, "train", "agent.py:solve", "--algorithm=verl", "--run=run", "--json"]
        words += ["--train=train.jsonl", "--val=val.jsonl", f"--model={model}"]
        words += [f"--steps={steps}", "--set=max_response_tokens=8"]
        return words + [f"--set={key}={value}" for key, value in settings.items()]

    return build


@pytest.fixture
def train(ray, command, tmp_path):
    def run(model, steps, **settings):
        words = command(model, steps, **settings)
        done = subprocess.run(words, cwd=tmp_path, env=ray, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + (tmp_path / "run/run.log").read_text()
        assert json.loads(done.stdout)["step"] == steps
        stored = Stored(tmp_path / "run")
        for rollout in stored.rollouts:
            assert rollout.mode == "val" or rollout.trained != bool(rollout.dropped)
        return stored

    return run


def training_workers(ray):
    """Those of this test's own cluster."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_ours = process.environ().get("RAY_AUTH_TOKEN") == ray["RAY_AUTH_TOKEN"]
            found += [process] * (is_ours and "WorkerDict" in " ".join(process.cmdline()))
    return found


def first_gradient(checkpoint):
    """After one step, Adam's first moment is a tenth of it. Each worker saves a shard."""
    files = sorted(checkpoint.glob("global_step_1/actor/optim_world_size_*"))
    shards = [torch.load(file, weights_only=False)["state"] for file in files]
    pieces = [shard[n]["exp_avg"]._local_tensor.flatten() for n in shards[0] for shard in shards]
    return len(shards), 10 * torch.cat(pieces)


async def our_gradient(model, stored, **options):
    groups = {}
    for each in stored.trajectories:
        if each.rollout.notes.get("trained_at") == 1:
            groups.setdefault(each.rollout.group, []).append(each)
    options = GRPOOptions(**options)
    batch = assemble(list(groups.values()), lambda _: True, options, _credit.choose(options))
    async with started(model, lora=False) as engine:
        metrics = await policy_update(engine, batch, options)
        moments = engine.learner._optimizer.moments()
    return metrics, 10 * torch.cat([each["exp_avg"].flatten() for each in moments.values()])


def expect_our_gradient(model, folder, workers, **options):
    stored = Stored(folder)
    ours, gradient = asyncio.run(our_gradient(model, stored, **options))
    shards, theirs = first_gradient(folder / "checkpoints/step-000001")
    assert shards == workers and 0 <= stored.metrics[1]["logprob_gap"] < 1e-3
    assert stored.metrics[1]["loss"] == pytest.approx(ours["loss"], abs=1e-4)
    assert stored.metrics[1]["grad_norm"] == pytest.approx(ours["grad_norm"], rel=1e-4)
    assert (theirs - gradient).norm() / gradient.norm() < 1e-4


def test_two_nodes_take_our_gradient_and_resume_after_a_worker_is_killed(
    ray, command, train, tiny, tmp_path
):
    settings = {"learning_rate": 1e-2, "save_every": 1, "keep_checkpoints": 9}
    settings |= {"credit": "discounted", "verl.trainer.nnodes": 2}
    words = command(tiny, 99, **settings)
    with subprocess.Popen(words, cwd=tmp_path, env=ray, stderr=subprocess.PIPE, text=True) as first:
        try:
            while not (tmp_path / "run/checkpoints/step-000001").exists():
                assert first.poll() is None, first.stderr.read()
                time.sleep(0.05)
            workers = training_workers(ray)
            assert len({each.parent().pid for each in workers}) == 2
            while "update_actor" not in " ".join(workers[1].cmdline()):
                time.sleep(0.001)
            workers[1].kill()
            assert "verl failed" in first.communicate(timeout=200)[1]
        finally:
            first.kill()
    expect_our_gradient(tiny, tmp_path / "run", 2, credit="discounted")

    steps = len(list(tmp_path.glob("run/checkpoints/step-*")))
    stored = train(tiny, steps, **settings)
    load = transformers.AutoModelForCausalLM.from_pretrained
    saved = tmp_path / f"run/checkpoints/step-{steps:06}"
    before, after = (load(model).state_dict() for model in (tiny, saved))
    assert all((after[name] - before[name]).abs().max() > 0.008 for name in before)
    trained = [each for each in stored.trajectories if each.rollout.trained]
    versions = {(each.rollout.step, c.policy_version) for each in trained for c in each.triplets}
    assert versions == {(step, step - 1) for step in range(1, steps + 1)}
    assert stored.metrics[steps]["logprob_gap"] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("ray", [(1, 2)], indirect=True)
@pytest.mark.parametrize("workers", [1, 2])
def test_workers_on_one_node_take_our_gradient(workers, train, tiny, tmp_path):
    train(tiny, 1, **{"verl.trainer.n_gpus_per_node": workers})
    expect_our_gradient(tiny, tmp_path / "run", workers)


def test_ppo_with_lora_imitates_a_reference_overlaps_its_rollouts_and_resumes(
    train, tiny, tmp_path
):
    settings = {"method": "ppo", "overlap": 1, "learning_rate": 1e-2}
    settings |= {f"verl.actor_rollout_ref.model.{k}": v for k, v in LORA.items()}
    settings |= {"reference": "reply", "reference_steps": 2, "success_reward": 0}
    train(tiny, 3, **settings)
    stored = train(tiny, 6, **settings)
    assert stored.metrics[2]["reference_loss"] < stored.metrics[1]["reference_loss"] - 0.05
    assert all("value_loss" in stored.metrics[step] for step in (3, 4, 5, 6))
    assert {r.reason for r in stored.rollouts} == {None}  # no call failed during a swap
    assert max(len(attempts) for attempts in stored.attempts) == 1
    lags = [
        each.rollout.notes["trained_at"] - 1 - call.policy_version
        for each in stored.trajectories
        for call in each.triplets
        if each.rollout.trained
    ]
    assert max(lags) > 0
    # verl sends a merged adapter to its servers in bfloat16.
    assert max(stored.metrics[step]["logprob_gap"] for step in (3, 4, 5, 6)) < 0.02
    saved = tmp_path / "run/checkpoints/step-000006/adapter_model.safetensors"
    assert any(v.any() for k, v in safetensors.torch.load_file(saved).items() if "lora_B" in k)
    exported = subprocess.run([*AGL, "export", "run", "out"], cwd=tmp_path, capture_output=True)
    assert exported.returncode == 0, exported.stderr
