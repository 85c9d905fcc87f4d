"""Settings and recipes, against verl's own schema."""

import importlib.util
import types
from pathlib import Path

import pytest
import torch
import yaml
from harness import say

from agl import Trainer, UsageError
from agl.plugin import ChatRequest, EngineSpec, load_plugin
from agl_algorithm_verl._config import Job, compose
from agl_algorithm_verl._engine import VerlEngine
from agl_algorithm_verl._options import VerlOptions

RECIPES = sorted(Path(__file__).parents[1].glob("recipes/*.yaml"))


def composed(device="cpu", **settings):
    job = Job("a-model", 438, 7000, Path("run/verl"))
    return compose(VerlOptions(**settings), load_plugin("device", device)().settings("verl"), job)


@pytest.fixture
def eight_devices(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    npu = types.SimpleNamespace(device_count=lambda: 8)
    monkeypatch.setattr("agl_device_ascend._ascend._npu", lambda: npu)


@pytest.mark.usefixtures("eight_devices")
@pytest.mark.parametrize("name", ["spider-cuda", "spider-ascend", "spider-multi-node"])
def test_a_recipe_composes_into_the_reference_job(name):
    (path,) = (each for each in RECIPES if each.stem == name)
    Trainer(config=path)  # every key is known
    settings = yaml.safe_load(path.read_text())
    config = composed(**settings)
    data, trainer, parts = config.data, config.trainer, config.actor_rollout_ref
    assert (data.train_batch_size, parts.rollout.n, parts.actor.optim.lr) == (32, 4, 1e-6)
    assert (data.max_prompt_length, data.max_response_length) == (4096, 2048)
    assert (settings["val_every"], trainer.save_freq) == (32, 64)
    assert not config.algorithm.use_kl_in_reward and settings["epochs"] == 2
    assert trainer.device == ("npu" if "ascend" in name else "cuda")
    assert trainer.nnodes == (2 if "multi" in name else 1)
    assert len(RECIPES) == 3


@pytest.mark.parametrize("device", ["cpu", "cuda", "ascend"])
@pytest.mark.usefixtures("eight_devices")
def test_verl_knows_every_setting_that_a_device_gives(device):
    settings = load_plugin("device", device)().settings("verl")
    assert composed(device, verl=settings).trainer.device == settings["trainer.device"]


@pytest.mark.usefixtures("eight_devices")
@pytest.mark.parametrize("installed", [True, False])
def test_without_flash_attn_a_gpu_job_pads_its_batches(installed, monkeypatch, caplog):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: installed if n == "flash_attn" else find(n, *a)
    )
    model = composed("cuda").actor_rollout_ref.model
    assert model.use_remove_padding == installed == ("flash-attn" not in caplog.text)
    assert model.override_config.get("attn_implementation") == (None if installed else "sdpa")


@pytest.mark.parametrize("sampler", ["vllm", "sglang"])
async def test_a_seed_goes_only_to_a_sampler_that_takes_one(sampler, tiny, monkeypatch):
    sent = []

    async def generate(*_, sampling_params, **__):
        sent.append(sampling_params)
        fields = {"stop_reason": "completed", "extra_fields": {"global_steps": 0}}
        return types.SimpleNamespace(token_ids=[70], log_probs=[-1.0], **fields)

    monkeypatch.setattr("agl_algorithm_verl._sampler.LLMServerClient.generate", generate)
    engine = VerlEngine(EngineSpec(tiny), VerlOptions())
    config = composed()
    config.actor_rollout_ref.rollout.name = sampler
    engine.sampler.connect(types.SimpleNamespace(config=config))
    await engine.complete(ChatRequest(say("Hi"), n=2, seed=7))
    assert [each.get("seed") for each in sent] == ([7, 8] if sampler == "vllm" else [None, None])


def test_any_setting_passes_through_nested_or_dotted():
    given = {"actor_rollout_ref": {"actor.clip_ratio_high": "0.28"}, "algorithm.gamma": 0.9}
    config = composed(verl=given)
    assert (config.actor_rollout_ref.actor.clip_ratio_high, config.algorithm.gamma) == (0.28, 0.9)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("trainer.n_nodes", 2, "did you mean 'trainer.nnodes'"),
        ("actor_rollout_ref.rollout.n", 2, "set group_size"),
        ("actor_rollout_ref.rollout.top_p", 0.5, "whole distribution"),
        ("actor_rollout_ref.actor.loss_agg_mode", "best", "verl refuses"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(key, value, message):
    with pytest.raises(UsageError, match=message):
        composed(verl={key: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "ppo", "credit": "discounted"}, "verl computes the advantages"),
        ({"reference": "answer", "kl_coef": 0.1}, "would undo the supervised steps"),
    ],
)
def test_settings_that_would_have_no_effect_together_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        composed(**settings)
