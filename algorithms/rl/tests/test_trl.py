"""On one batch, TRL's DPO trainer and ours have the same loss and gradient."""

import datasets
import pytest
import torch
import transformers
import trl
from harness import say
from torch_harness import started, to_triplets

from agl.plugin import ChatRequest
from agl_algorithm_rl._batch import Batch
from agl_algorithm_rl._dpo import DPO
from agl_algorithm_rl._options import DPOOptions
from agl_algorithm_rl._tensor_loss import WeightedLogprobs


async def test_dpo_agrees_with_trl(tiny, tmp_path):
    async with started(tiny, lora=False, learning_rate=1e-2, max_grad_norm=1e9) as engine:
        await engine.learner.keep_reference()
        calls = to_triplets(await engine.complete(ChatRequest(say("Hi"), n=4, max_tokens=6)), 1.0)
        await engine.learner.step(calls[:1], WeightedLogprobs([-1.0]))
        await engine.learner.save(tmp_path)
        dpo = DPO(DPOOptions(beta=0.3))
        dpo.learner = engine.learner
        ours = await dpo.update(Batch([[(call, 0.0)] for call in calls]), 1.0)

    load = transformers.AutoModelForCausalLM.from_pretrained
    settings = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    trainer = trl.DPOTrainer(
        model := load(tmp_path),
        load(tiny),
        args=trl.DPOConfig(str(tmp_path / "trl"), beta=0.3, **settings),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(tiny),
    )
    pairs = [
        {"prompt_ids": a.prompt_ids, "chosen_ids": a.response_ids, "rejected_ids": b.response_ids}
        for a, b in (calls[:2], calls[2:])
    ]
    loss = trainer.compute_loss(model, trainer.data_collator(pairs))
    gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
    assert abs(loss.item() - 0.6931) > 0.01  # the policy has left its reference
    assert ours["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert ours["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-3)
