"""The rules for a device. They need agl-engine-torch, and the hardware."""

import contextlib
import importlib
import json
from collections.abc import AsyncIterator
from typing import Any

from agl import UsageError
from agl.plugin import EngineSpec, load_plugin
from agl_conformance._rules import Subject, Suite, expect
from agl_conformance._suites.engine_parts import Likelihood, gap_between
from agl_conformance._suites.sampler import sampled

suite = Suite()


@suite.rule(
    fix="Follow agl.plugin.Device: each answer must be plain data of the type that it names."
)
def description(subject: Subject) -> None:
    """It states its priority, type, memory and collective backend, and its libraries' settings."""
    device = subject.plugin()
    expect(isinstance(device.priority, int), "`priority` is no integer")
    expect(device.collective_backend, "`collective_backend` is empty")
    expect(device.dtype() in ("float32", "bfloat16"), f"`dtype` returns {device.dtype()!r}")
    expect(device.memory() > 2**20, f"`memory` returns {device.memory()}, which cannot be bytes")
    for library in ("verl", "vllm"):
        try:
            settings = device.settings(library)
        except UsageError:  # that library does not run on it
            continue
        expect(dict(json.loads(json.dumps(settings))) == settings, f"{library}'s are not JSON")


@suite.rule(fix="Have `setup` return a torch device that works, and `dtype` a type that it has.")
def arithmetic(subject: Subject) -> None:
    """Attention and its gradient, in the device's own type, agree with the CPU's float64."""
    import torch

    def gradient(place: str, dtype: torch.dtype) -> torch.Tensor:
        values = torch.randn(1, 4, 32, 16, generator=torch.Generator().manual_seed(0))
        values = values.to(place, dtype).requires_grad_()
        attend = torch.nn.functional.scaled_dot_product_attention
        attend(values, values, values, is_causal=True).square().sum().backward()
        assert values.grad is not None
        return values.grad.cpu().double()

    device = subject.plugin()
    seen, wanted = (
        gradient(device.setup(), getattr(torch, device.dtype())),
        gradient("cpu", torch.float64),
    )
    error = float((seen - wanted).norm() / wanted.norm())
    expect(error < (0.05 if device.dtype() == "bfloat16" else 0.005), f"the error is {error:.1%}")


@contextlib.asynccontextmanager
async def _engines(subject: Subject) -> AsyncIterator[list[Any]]:
    """The torch engine on the device in its own type, and in plain torch on the CPU in float32."""
    kind, engines = load_plugin("engine", "torch"), []
    kit = importlib.import_module(kind.conformance)
    model = subject.settings.get("model") or kit.model(subject.folder / "model")
    async with contextlib.AsyncExitStack() as stack:
        for device, settings in (
            (subject.name, {"compile": subject.settings.get("compile")}),
            ("cpu", {"precision": "float32", "compile": False}),
        ):
            lora = subject.settings.get("lora", True)
            options = kind.Options(learning_rate=3e-3, lora=lora, **settings)
            engines.append(kind(EngineSpec(model, device=device, training=True), options))
            stack.push_async_callback(engines[-1].close)
            await engines[-1].start()
        yield engines


def _expect_close(subject: Subject, these: Any, those: Any, what: str) -> None:
    gap, limit = (
        gap_between(these, those),
        0.05 if subject.plugin().dtype() == "bfloat16" else 0.002,
    )
    expect(gap < limit, f"{what} differ by {gap:.4f} nats a token")


@suite.rule(fix="Look for a kernel that is wrong in this type: try float32 in `dtype`.")
async def sampling(subject: Subject) -> None:
    """The log-probabilities of what it samples are the CPU's."""
    async with _engines(subject) as (device, cpu):
        calls = await sampled(device.sampler, 0.7)
        own = [call.logprobs for call in calls]
        _expect_close(
            subject, own, await cpu.learner.logprobs(calls), "its samples and the CPU's scores"
        )


@suite.rule(fix="Look for a backward kernel that is wrong in this type: try float32 in `dtype`.")
async def gradient_step(subject: Subject) -> None:
    """A gradient step has the CPU's size, and leads where the CPU's does."""
    async with _engines(subject) as (device, cpu):
        calls = await sampled(cpu.sampler, 0.7)
        seen, wanted = [
            (await each.learner.step(calls, Likelihood()))["grad_norm"] for each in (device, cpu)
        ]
        expect(abs(seen / wanted - 1) < 0.05, f"the gradient is {seen:.3f} long, not {wanted:.3f}")
        after = [await each.learner.logprobs(calls) for each in (device, cpu)]
    step, gap = gap_between([c.logprobs for c in calls], after[1]), gap_between(*after)
    expect(gap < step / 4, f"the step, of {step:.4f} nats a token, is off by {gap:.4f}")


@suite.rule(fix="Check that tensors copy to the device and back unchanged.")
async def checkpoints(subject: Subject) -> None:
    """What it saves loads on the device and on the CPU, and scores the same."""
    (folder := subject.folder / "checkpoint").mkdir()
    async with _engines(subject) as (device, cpu):
        calls = await sampled(cpu.sampler, 0.7)
        await device.learner.step(calls, Likelihood())
        await device.learner.save(folder)
        saved = await device.learner.logprobs(calls)
        await device.learner.step(calls, Likelihood())
        for engine in (device, cpu):
            await engine.learner.load(folder)
            _expect_close(
                subject, await engine.learner.logprobs(calls), saved, "the saved and the loaded"
            )
