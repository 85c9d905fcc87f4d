"""The engine's refusals, and its steps on a server that sums losses as the hosted one does."""

import asyncio
import json
import tarfile
from types import SimpleNamespace

import httpx
import pytest
import safetensors.torch
import services
import torch
import transformers
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from harness import say
from tinker import NotFoundError, types
from torch_harness import save_adapter

from agl import AGLError, UsageError
from agl.plugin import ChatRequest, EngineError, EngineSpec, RequestError, TokenRequest, Triplet
from agl_engine_tinker import _adapter
from agl_engine_tinker._checkpoint import Checkpoint
from agl_engine_tinker._engine import TinkerEngine
from agl_engine_tinker._options import TinkerOptions
from agl_engine_tinker._service import Service
from agl_engine_tinker._training_client import TrainingClient
from agl_renderer import Chat

KEY = "tml-s3cret"
TRIPLETS = [Triplet([1, 2, 3], [4, 5]), Triplet([1], [6, 7, 8])]
GRADIENTS = [[0.5, -2.0], [1.0, 0.0, -0.25]]


@pytest.fixture(autouse=True)
def nowhere(monkeypatch):
    url = f"http://127.0.0.1:{services.free_port()}"
    monkeypatch.setenv("TINKER_BASE_URL", url)
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    monkeypatch.setenv("TINKER_TELEMETRY", "0")
    return url


def engine_of(model, endpoint=None, **fields):
    spec = EngineSpec(str(model), endpoint, training=True, **fields)
    return TinkerEngine(spec, TinkerOptions(tinker_outage_seconds=0.2))


def linear(gradients):
    """A loss with these derivatives."""
    return SimpleNamespace(gradients=lambda logprobs: (0.0, gradients))


class SummingClient:
    """A training client whose model gives token `n` the log-probability `-n`."""

    def __init__(self, fails=False):
        self.fails, self.gradient, self.steps = fails, {}, 0

    async def forward(self, data, loss):
        rows = [[-float(n) for n in each.loss_fn_inputs["target_tokens"].data] for each in data]
        outputs = [{"logprobs": types.TensorData(data=row, dtype="float32")} for row in rows]
        return types.ForwardBackwardOutput(
            loss_fn_output_type="scalar", loss_fn_outputs=outputs, metrics={"loss:sum": 0.0}
        )

    async def forward_backward(self, data, loss):
        assert loss == "cross_entropy"
        for datum in data:
            targets, weights = (datum.loss_fn_inputs[k].data for k in ("target_tokens", "weights"))
            for pair, weight in zip(
                zip(datum.model_input.to_ints(), targets, strict=True), weights, strict=True
            ):
                self.gradient[pair] = self.gradient.get(pair, 0) - weight
        if self.fails:
            raise ValueError(f"lost the second chunk for {KEY}")

    async def optim_step(self, adam):
        self.steps += 1
        return types.OptimStepResponse()


async def test_each_gradient_reaches_its_own_token_and_none_the_prompt():
    learner = TrainingClient(Service(None, 1), client := SummingClient())
    assert await learner.logprobs(TRIPLETS) == [[-4, -5], [-6, -7, -8]]
    await learner.step(TRIPLETS, linear(GRADIENTS), types.AdamParams())
    moved = {pair: value for pair, value in client.gradient.items() if value}
    assert (moved, client.steps) == ({(3, 4): 0.5, (4, 5): -2, (1, 6): 1, (7, 8): -0.25}, 1)


async def test_a_failed_backward_pass_is_neither_applied_nor_repeated():
    learner = TrainingClient(Service(None, 1), client := SummingClient(fails=True))
    with pytest.raises(EngineError, match=r"compute gradients.*chunk for \*\*\*"):
        await learner.step(TRIPLETS, linear(GRADIENTS), types.AdamParams())
    client.fails = False
    with pytest.raises(EngineError, match="could count twice"):
        await learner.step(TRIPLETS, linear(GRADIENTS), types.AdamParams())
    assert (client.gradient[3, 4], client.steps) == (0.5, 0)


@pytest.mark.parametrize(
    ("gradients", "problem"), [([[1.0], [1.0]], "each token"), ([[0, 1e999], [0] * 3], "finite")]
)
async def test_malformed_gradients_are_not_sent(gradients, problem):
    learner = TrainingClient(Service(None, 1), client := SummingClient())
    with pytest.raises(AGLError, match=problem):
        await learner.step(TRIPLETS, linear(gradients), types.AdamParams())
    assert not client.gradient


async def test_undo_restores_the_state_that_was_saved_before_the_step(tiny):
    class Saving(SummingClient):
        async def save_state(self, name, ttl_seconds):
            return SimpleNamespace(path=f"tinker://after/{self.steps}")

    async def restore(path):
        restored.append(path)
        return Saving()

    engine, restored = engine_of(tiny), []
    learner, service = engine.learner, engine._model.service
    service.client = SimpleNamespace(create_training_client_from_state_with_optimizer_async=restore)
    engine._model.adapter = TrainingClient(service, Saving())
    await learner.step(TRIPLETS, linear(GRADIENTS))
    await learner.step(TRIPLETS, linear(GRADIENTS), undoable=True)
    await learner.undo()
    assert (restored, learner.version()) == (["tinker://after/1"], 3)
    with pytest.raises(EngineError, match="no step to undo"):
        await learner.undo()


async def test_a_step_waits_for_a_call_even_if_its_agent_hung_up(tiny):
    arrived, finish, events = asyncio.Event(), asyncio.Event(), []

    async def sample_async(*_):
        arrived.set()
        await finish.wait()
        events.append("sampled")
        return SimpleNamespace(sequences=[SimpleNamespace(tokens=[1], logprobs=[-1.0])])

    async def publish():
        events.append("published")
        return SimpleNamespace(sample_async=sample_async)

    async def step(*_):
        events.append("stepped")

    engine = TinkerEngine(EngineSpec(tiny, training=True), TinkerOptions())
    engine._model.adapter = SimpleNamespace(sampling_client=publish, step=step)
    request = TokenRequest([1], 1)
    abandoned = asyncio.create_task(engine.sampler.sample(request))
    await arrived.wait()
    abandoned.cancel()
    stepping = asyncio.create_task(engine.learner.step(TRIPLETS, linear(GRADIENTS)))
    later = asyncio.create_task(engine.sampler.sample(request))
    await asyncio.sleep(0.05)
    finish.set()
    await stepping
    assert (await later)[0].version == 1
    assert events == ["published", "sampled", "stepped", "published", "sampled"]


@pytest.mark.parametrize(
    ("fields", "fix"), [({"temperature": 0.7}, "temperature=1"), ({"schema": {}}, "torch engine")]
)
async def test_a_reply_from_another_distribution_is_not_trained_on(tiny, fields, fix):
    engine, triplets = engine_of(tiny), [Triplet([1], [2], **fields)]
    with pytest.raises(UsageError, match=fix):
        await engine.learner.logprobs(triplets)
    with pytest.raises(UsageError, match=fix):
        await engine.learner.step(triplets, linear([[1.0]]))


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
    ],
)
async def test_a_constraint_is_refused_and_not_ignored(tiny, fields):
    with pytest.raises(RequestError, match="cannot hold a reply"):
        await engine_of(tiny).complete(ChatRequest(say("Hi"), **fields))


@pytest.mark.parametrize(("key", "problem"), [("", "is not set"), ("sk-x1", "is not a Tinker key")])
async def test_a_missing_or_malformed_key_is_named(tiny, monkeypatch, key, problem):
    monkeypatch.setenv("TINKER_API_KEY", key)
    with pytest.raises(UsageError, match=f"TINKER_API_KEY {problem}") as caught:
        await engine_of(tiny).start()
    assert "sk-x1" not in str(caught.value)


async def test_a_key_that_the_server_refuses_is_named_and_not_shown(tiny, server, monkeypatch):
    server.script = lambda body: (401, {"detail": f"unknown key {KEY}"})
    monkeypatch.setattr(
        server.RequestHandlerClass, "do_GET", lambda self: self.send_error(401), raising=False
    )
    with pytest.raises(UsageError, match=r"refused the key.*check TINKER_API_KEY") as caught:
        await engine_of(tiny, server.url).start()
    assert server.bodies and KEY not in str(caught.value)


async def test_a_server_that_is_down_ends_the_start_and_a_call_in_flight(tiny, nowhere):
    with pytest.raises(EngineError, match=f"{nowhere} does not answer"):
        await engine_of(tiny).start()
    with pytest.raises(EngineError, match="does not answer"):
        await Service(None, 0.2).result("sample", asyncio.Event().wait())


@pytest.mark.parametrize("url", ["localhost:8000", "http://me:s3cret@127.0.0.1:1"])
def test_a_malformed_address_is_refused_and_not_shown(url):
    with pytest.raises(UsageError, match="is a URL such as") as caught:
        Service(url, 1)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(("text", "problem"), [('{"format": 2}', "upgrade"), ("{", "damaged")])
def test_a_checkpoint_that_cannot_be_read_is_named(tmp_path, text, problem):
    (tmp_path / "tinker.json").write_text(text)
    with pytest.raises(UsageError, match=problem):
        engine_of(tmp_path)


async def test_weights_of_another_engine_are_not_taken_for_the_base_model(tiny, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": tiny}))
    with pytest.raises(UsageError, match="takes no uploads"):
        engine_of(tmp_path)
    with pytest.raises(UsageError, match="the engine that saved it"):
        await engine_of(tiny).learner.load(tmp_path)


async def test_a_run_goes_back_to_its_own_server_and_its_export_asks_for_it(
    tiny, tmp_path, monkeypatch, nowhere
):
    own, saved = f"http://127.0.0.1:{services.free_port()}", tmp_path / "saved"
    save_adapter(tmp_path / "adapter", tiny)

    async def download(file):
        with tarfile.open(file, "w") as archive:
            archive.add(tmp_path / "adapter", ".")

    async def save_state():
        return "tinker://a/weights/b"

    first = engine_of(tiny, own)
    first._model.adapter = SimpleNamespace(download=download, save_state=save_state)
    saved.mkdir()
    await first.learner.save(saved)
    assert KEY not in (saved / "tinker.json").read_text()
    for engine, server in (
        (engine_of(saved), own),
        (engine_of(tiny, pins=first.pins()), own),  # a run that resumes
        (engine_of(saved, nowhere), nowhere),
    ):
        with pytest.raises(EngineError, match=f"{server} does not answer"):
            await engine.start()

    await engine_of(saved).learner.export(out := tmp_path / "out", None, adapter=False)
    assert own not in (out / "tinker.json").read_text()
    with pytest.raises(EngineError, match=f"{nowhere} does not answer"):
        await engine_of(out).start()
    monkeypatch.delenv("TINKER_BASE_URL")
    monkeypatch.delenv("TINKER_API_KEY")  # so that no mistake reaches the hosted service
    with pytest.raises(UsageError, match="server of your own: name it"):
        await engine_of(out).start()


async def test_an_adapter_that_peft_would_read_in_part_is_never_merged(tiny, tmp_path):
    layers = ("self_attn.q_proj", "mlp.experts.w1")
    weights = {f"base_model.model.model.layers.0.{n}.lora_A.weight": torch.ones(1) for n in layers}
    safetensors.torch.save_file(weights, tmp_path / _adapter.WEIGHTS)
    (tmp_path / _adapter.CONFIG).write_text("{}")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in (_adapter.WEIGHTS, _adapter.CONFIG):
            archive.add(tmp_path / name, name)
    (saved := tmp_path / "saved").mkdir()
    _adapter.unpack(tmp_path / "a.tar", saved, Chat(tiny))
    Checkpoint(base_model=tiny, state="tinker://a/weights/b", policy_version=1).save(saved)
    with pytest.raises(UsageError, match="cannot be converted"):
        await engine_of(saved).learner.export(tmp_path / "merged", None, adapter=False)
    await engine_of(saved).learner.export(tmp_path / "out", None, adapter=True)
    assert safetensors.torch.load_file(tmp_path / "out" / _adapter.WEIGHTS).keys() == weights.keys()
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [257]


@pytest.mark.parametrize("exports", [True, False])
async def test_an_adapter_downloads_by_either_route_and_the_key_follows_no_link(
    tiny, tmp_path, nowhere, exports
):
    save_adapter(folder := tmp_path / "files", tiny)
    with tarfile.open(tmp_path / "whole.tar", "w") as whole:
        whole.add(folder, ".")
    (tmp_path / "whole.tar").rename(folder / "whole.tar")
    keys = {}

    async def serve(request):
        keys[name := request.path.rpartition("/")[2]] = request.headers.get("X-API-Key")
        if name == "archive":
            raise web.HTTPFound("/whole.tar")
        return web.FileResponse(folder / name)

    async def save(*_, **__):
        return SimpleNamespace(path="tinker://run/name")

    async def export(*_):
        if not exports:
            response = httpx.Response(404, request=httpx.Request("POST", nowhere))
            raise NotFoundError("no such route", response=response, body=None)
        return await save()

    async def urls(_):
        return SimpleNamespace(
            urls={each.name: f"{nowhere}/{each.name}" for each in folder.iterdir()}
        )

    service, rest = Service(nowhere, 5), SimpleNamespace(get_external_weights_urls=urls)
    service.client = SimpleNamespace(create_rest_client=lambda: rest)
    client = SimpleNamespace(save_weights_external=export, save_weights_for_sampler=save)
    async with RawTestServer(serve, port=int(nowhere.rpartition(":")[2])):
        await TrainingClient(service, client).download(tmp_path / "adapter.tar")
    _adapter.unpack(tmp_path / "adapter.tar", tmp_path, Chat(tiny))
    assert (tmp_path / _adapter.WEIGHTS).read_bytes() == (folder / _adapter.WEIGHTS).read_bytes()
    files = {_adapter.CONFIG: None, _adapter.WEIGHTS: None}
    assert keys == (files if exports else {"archive": KEY, "whole.tar": None})
