"""A killed trainer resumes to the very weights that an undisturbed one reaches."""

import json
import os
import subprocess

import psutil
import pytest
import torch
from harness import AGL, Stored, agent_file, run_agl, wait_until, write_jsonl
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

AGENT = """

def solve(task, llm):
    reply = ask(llm, task["q"])
    if (step := os.environ.get("HOLD_AFTER")) and Path(f"run/checkpoints/step-{step}").exists():
        Path("held").touch()
        time.sleep(100)
    return sum(map(ord, reply)) % 5
"""

# Runs `agl`, and kills it as the named function is called for the given time.
SABOTEUR = """
import os, pkgutil, signal, sys
from agl._cli import main

owner, _, name = sys.argv[1].rpartition(".")
owner, left = pkgutil.resolve_name(owner), int(sys.argv[2])
original = getattr(owner, name)

def dying(*args, **kwargs):
    global left
    if not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args, **kwargs)

setattr(owner, name, dying)
main(sys.argv[3:])
"""


@pytest.fixture(scope="module")
def command(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tasks = write_jsonl(folder / "tasks.jsonl", [{"q": word} for word in ("a", "b", "c", "d")])
    settings = "tasks_per_step=2 group_size=4 max_tokens=4 val_every=2 precision=float32"
    settings += " adapters="
    return [
        *f"train {agent_file(folder, AGENT)} --train {tasks} --val {tasks} --model {tiny}".split(),
        *["--run", "run", "--steps", "4"],
        *(word for setting in settings.split() for word in ("--set", setting)),
    ]


def finish(command, folder):
    finished = run_agl(*command, cwd=folder)
    assert finished.returncode == 0, finished.stderr
    assert all(word in finished.stdout for word in ("before", "after", "agl export run"))
    assert json.loads(run_agl("status", folder / "run", "--json").stdout)["step"] == 4
    checkpoint = folder / "run/checkpoints/step-000004"
    moments = torch.load(checkpoint / "optimizer.pt")["optimizer"]
    tensors = [*load_file(checkpoint / "adapter_model.safetensors").values()]
    return {
        "weights": torch.cat([tensor.flatten() for tensor in tensors]),
        "moments": torch.cat([state["exp_avg"].flatten() for state in moments.values()]),
        "trained": [
            (r.step, r.task, r.reward) for r in Stored(folder / "run").rollouts if r.trained
        ],
        "log": finished.stderr,
    }


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    return finish(command, tmp_path_factory.mktemp("undisturbed"))


def assert_resumes(command, folder, undisturbed, after_step):
    resumed = finish(command, folder)
    assert f"Resuming run after step {after_step}" in resumed["log"]
    assert resumed["trained"] == undisturbed["trained"] != []
    for name in ("weights", "moments"):
        torch.testing.assert_close(resumed[name], undisturbed[name], atol=1e-6, rtol=1e-3)


def test_kill_9_among_the_rollouts_that_follow_an_epochs_end(command, undisturbed, tmp_path):
    environment = os.environ | {"HOLD_AFTER": "000002"}
    with subprocess.Popen([*AGL, *command], cwd=tmp_path, env=environment) as trainer:
        try:
            wait_until((tmp_path / "held").exists)
            runners = psutil.Process(trainer.pid).children()
        finally:
            trainer.kill()
    assert runners
    wait_until(lambda: all(not r.is_running() or r.status() == "zombie" for r in runners), 20)
    assert_resumes(command, tmp_path, undisturbed, after_step=2)
    assert "interrupted" in {rollout.dropped for rollout in Stored(tmp_path / "run").rollouts}


@pytest.mark.parametrize(
    ("function", "call", "after_step"),
    [("agl_engine_torch._learner.optimizer:Optimizer.step", 3, 2), ("torch.save", 3, 1)],
    ids=["in the update", "in the checkpoint that ends an epoch"],
)
def test_kill_9_while_learning_or_saving(
    command, undisturbed, tmp_path, function, call, after_step
):
    killed = subprocess.run([AGL[0], "-c", SABOTEUR, function, str(call), *command], cwd=tmp_path)
    assert killed.returncode == -9
    assert_resumes(command, tmp_path, undisturbed, after_step)
