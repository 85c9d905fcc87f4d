"""The real client against SkyRL's server, with PyTorch as the judge of what it computes."""

import contextlib
import json
import os
from types import SimpleNamespace

import peft
import pytest
import services
import torch
import transformers
from harness import save_tiny_model, say

from agl import UsageError
from agl.plugin import ChatRequest, EngineError, EngineSpec, Triplet
from agl_conformance._cli import main
from agl_engine_tinker._engine import TinkerEngine
from agl_engine_tinker._options import TinkerOptions

pytestmark = [pytest.mark.apart, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def skyrl(tiny, tmp_path_factory):
    try:
        server = services.tinker_server(tmp_path_factory.mktemp("skyrl"), tiny)
    except services.Missing as missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINKER_API_KEY", "tml-local")
        patch.setenv("TINKER_TELEMETRY", "0")
        yield server


@contextlib.asynccontextmanager
async def started(server, model, training=True, **settings):
    spec = EngineSpec(str(model), server.url, training=training)
    engine = TinkerEngine(spec, TinkerOptions(lora_rank=4, learning_rate=3e-3, **settings))
    await engine.start()
    try:
        yield engine
    finally:
        await engine.close()


async def sample(engine):
    answer = await engine.complete(ChatRequest(say("Write a story."), n=3, max_tokens=8))
    return [Triplet(answer.prompt_ids, c.token_ids, logprobs=c.logprobs) for c in answer.choices]


def linear(gradients):
    """A loss with these derivatives."""
    return SimpleNamespace(gradients=lambda logprobs: (0.0, gradients))


def scores(model, triplet):
    ids = torch.tensor([*triplet.prompt_ids, *triplet.response_ids])
    logprobs = model(ids[None, :-1]).logits[0].log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[len(triplet.prompt_ids) - 1 :, 0]


@pytest.mark.parametrize(
    ("kind", "lacking"),
    [
        ("engine", {"image-training", "json-output"}),
        ("sampler", set()),
        ("learner", {"hidden-states", "rescale"}),
    ],
)
def test_it_conforms(skyrl, tiny, tmp_path, kind, lacking):
    flags = ["--set", f"model={tiny}", "--set", f"endpoint={skyrl.url}"]
    assert main([kind, "tinker", *flags, "--report", str(tmp_path / "report")]) == 0
    rules = json.loads((tmp_path / "report").read_text())["kits"][0]["rules"]
    assert {rule["rule"] for rule in rules if rule["status"] != "passed"} == lacking


async def test_a_step_follows_pytorch_s_gradient_and_its_weights_export(skyrl, tiny, tmp_path):
    before, after, out = (tmp_path / name for name in ("before", "after", "out"))
    before.mkdir(), after.mkdir()
    async with started(skyrl, tiny) as engine:
        first, *others = await sample(engine)
        triplets = [Triplet(first.prompt_ids, first.response_ids[:3]), *others]
        # Of both signs and of unequal sizes, which a server that averages would distort.
        gradients = [
            [scale * (n + 1) for n in range(len(each.response_ids))]
            for scale, each in zip((-1.0, 0.2, -0.05), triplets, strict=True)
        ]
        await engine.learner.save(before)
        metrics = await engine.learner.step(triplets, linear(gradients))
        await engine.learner.save(after)

    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    model = peft.PeftModel.from_pretrained(base, before, is_trainable=True)
    pairs = zip(triplets, gradients, strict=True)
    sum(scores(model, triplet) @ torch.tensor(each) for triplet, each in pairs).backward()
    grads = {n.replace(".default", ""): w.grad for n, w in model.named_parameters() if "lora" in n}
    old, new = (peft.load_peft_weights(str(each), device="cpu") for each in (before, after))
    gradient = torch.cat([grads[name].flatten() for name in old])
    moved = torch.cat([(new[name] - old[name]).flatten() for name in old])
    assert metrics["grad_norm"] == pytest.approx(gradient.norm().item(), rel=0.01)
    assert torch.cosine_similarity(moved, -gradient.sign(), dim=0) > 0.99  # Adam's first step

    trained = TinkerEngine(EngineSpec(str(after), skyrl.url), TinkerOptions())
    await trained.learner.export(out, None, adapter=False)
    merged = transformers.AutoModelForCausalLM.from_pretrained(out)
    async with started(skyrl, after, training=False) as hosted:
        for triplet in await sample(hosted):
            assert scores(merged, triplet).tolist() == pytest.approx(triplet.logprobs, abs=0.01)
            assert scores(model, triplet).tolist() != pytest.approx(triplet.logprobs, abs=0.01)


async def test_the_base_model_is_served_without_an_adapter(skyrl, tiny):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    async with started(skyrl, tiny, training=False) as engine:
        triplet, *_ = await sample(engine)
    assert scores(base, triplet).tolist() == pytest.approx(triplet.logprobs, abs=0.01)


async def test_a_model_that_the_server_lacks_is_refused_with_those_it_has(skyrl, tiny, tmp_path):
    with pytest.raises(UsageError, match=f"has no model.*one of {tiny}"):
        async with started(skyrl, save_tiny_model(tmp_path, "llama")):
            pass


async def test_a_server_that_dies_ends_the_step_with_an_error(skyrl, tiny):
    """The last in this file, since it leaves no server."""
    async with started(skyrl, tiny, tinker_outage_seconds=1) as engine:
        skyrl.kill()
        with pytest.raises(EngineError, match="does not answer"):
            await engine.learner.step([Triplet([1], [2])], linear([[1.0]]))
        assert engine.learner.version() == 0
