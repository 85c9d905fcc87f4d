"""QLoRA, on bitsandbytes' CPU back end."""

import importlib.util

import pytest
import torch
import transformers
from harness import save_tiny_model, say
from torch_harness import export, runner_of, started, to_triplets, update

from agl import UsageError
from agl.plugin import ChatRequest, EngineSpec
from agl_engine_torch._engine import TorchEngine
from agl_engine_torch._options import TorchOptions

HELLO = ChatRequest(say("Hello"), max_tokens=8, temperature=0)


def discourage(index, logprobs, entropy):
    return logprobs.sum()


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
async def test_a_4bit_model_trains_resumes_and_exports_what_it_trained(architecture, tmp_path):
    sizes = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.1}
    model = save_tiny_model(tmp_path / "model", architecture, **sizes)
    saved, out = tmp_path / "saved", tmp_path / "out"
    async with started(model, quantize="4bit") as engine:
        layer = runner_of(engine).hf_model.model.layers[0].mlp.up_proj.base_layer
        assert layer.weight.nbytes == 64 * 64 // 2
        calls = to_triplets(await engine.complete(HELLO), 0)
        await update(engine, calls, discourage)
        await engine.learner.save(saved)
        trained = to_triplets(await engine.complete(HELLO), 0)
        assert (await engine.learner.logprobs(trained))[0] == pytest.approx(
            trained[0].logprobs, abs=1e-3
        )
        assert sum((await engine.learner.logprobs(calls))[0]) < sum(calls[0].logprobs) - 0.5
        norm = (await update(engine, calls, discourage))["grad_norm"]
        await engine.learner.load(saved)
        assert (await update(engine, calls, discourage))["grad_norm"] == pytest.approx(norm)
    # The checkpoint says what it was trained on, so neither of these is told.
    await export(saved, out)
    async with started(str(saved)) as again:
        assert (await again.learner.logprobs(trained))[0] == pytest.approx(
            trained[0].logprobs, abs=1e-3
        )
    plain = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert {weight.dtype for weight in plain.parameters()} == {torch.float32}
    async with started(str(out)) as merged:
        assert (await merged.learner.logprobs(trained))[0] == pytest.approx(
            trained[0].logprobs, abs=1e-3
        )


async def test_the_gradient_is_that_of_the_rounded_weights(tiny, tmp_path):
    async with started(tiny, quantize="4bit") as engine:
        await engine.learner.save(tmp_path / "saved")
        calls = to_triplets(await engine.complete(HELLO), 0)
        norm = (await update(engine, calls, discourage))["grad_norm"]
    await export(tmp_path / "saved", tmp_path / "out")
    async with started(str(tmp_path / "out")) as rounded, started(tiny) as whole:
        assert (await update(rounded, calls, discourage))["grad_norm"] == pytest.approx(norm, 1e-3)
        assert (await update(whole, calls, discourage))["grad_norm"] != pytest.approx(norm, 1e-3)


def test_what_4_bits_rule_out_is_refused_before_loading(tiny, monkeypatch):
    with pytest.raises(UsageError, match="leave lora=true"):
        TorchEngine(EngineSpec(tiny), TorchOptions(quantize="4bit", lora=False))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n, *a: n != "bitsandbytes" and find(n, *a)
    )
    with pytest.raises(UsageError, match=r"pip install .*bitsandbytes"):
        TorchEngine(EngineSpec(tiny), TorchOptions(quantize="4bit"))
