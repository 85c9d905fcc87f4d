"""How far the torch engine is from plain transformers, on three turns with two images."""

import argparse
import asyncio
import base64
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import model_speed
import peft
import torch
import transformers
from PIL import Image

from agl.plugin import ChatRequest, EngineSpec, Triplet
from agl_engine_torch._engine import TorchEngine
from agl_engine_torch._options import TorchOptions

PROCESSOR = {"do_image_splitting": False}


def shown(image: Image.Image) -> dict[str, Any]:
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


async def ours(model: str, precision: Any, folder: Path) -> tuple[list[Any], dict[str, Any]]:
    """Each call with its images, and the gradient of their log-probabilities' sum."""
    options = TorchOptions(precision=precision, image_processor=PROCESSOR)
    engine = TorchEngine(EngineSpec(model, device="cpu", training=True), options)
    await engine.start()
    trained = {n: w for n, w in engine._model.runner.model.named_parameters() if w.requires_grad}
    for name, weight in trained.items():
        if "lora_B" in name:  # at zero, half of the gradient would be zero too
            torch.nn.init.normal_(weight, std=0.005)
    engine._model.clear_caches()
    first, second = Image.radial_gradient("L").convert("RGB"), Image.new("RGB", (320, 200), "red")
    calls, messages, images, urls = [], [], [], []
    for new, text in (([first], "What is this?"), ([], "Say more."), ([second], "And this?")):
        parts = [shown(image) for image in new]
        images, urls = images + new, urls + [part["image_url"]["url"] for part in parts]
        messages += [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        answer = await engine.complete(ChatRequest(list(messages), n=2, max_tokens=12))
        messages.append(answer.choices[0].message)
        calls += [
            (
                Triplet(answer.prompt_ids, each.token_ids, logprobs=each.logprobs, images=urls),
                images,
            )
            for each in answer.choices
        ]
    await engine.learner.save(folder)
    gradient = {}
    for name, weight in trained.items():
        weight.register_post_accumulate_grad_hook(
            lambda weight, name=name: gradient.update({name: weight.grad.clone()})
        )
    await model_speed.step(
        engine, [call for call, _ in calls], lambda _, logprobs, __: logprobs.sum()
    )
    await engine.close()
    return calls, gradient


def main(model: str, precision: str) -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        calls, gradient = asyncio.run(ours(model, precision, Path(folder)))
        base = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
        plain = peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()
    processor, gaps = transformers.AutoProcessor.from_pretrained(model, **PROCESSOR), []
    for call, images in calls:
        pixels = processor.image_processor([images], return_tensors="pt")
        ids = torch.tensor([call.prompt_ids + call.response_ids])
        logits = plain(input_ids=ids, **pixels).logits[0, len(call.prompt_ids) - 1 : -1]
        logprobs = logits.log_softmax(-1).gather(1, ids[0, len(call.prompt_ids) :, None])[:, 0]
        gaps += (logprobs.detach() - torch.tensor(call.logprobs)).abs().tolist()
        logprobs.sum().backward()
    wanted: Any = {name: weight.grad for name, weight in plain.named_parameters()}
    found, wanted = (
        torch.cat([each[n].flatten() for n in gradient]) for each in (gradient, wanted)
    )
    error = float((found - wanted).norm() / wanted.norm())
    print(json.dumps({"tokens": len(gaps), "logprob_gap": max(gaps), "gradient_error": error}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--precision", default="float32", choices=("float32", "bfloat16"))
    main(**vars(parser.parse_args()))
