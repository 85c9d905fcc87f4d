"""Checks a device and measures the engine on it, with random models, and writes one report."""

import argparse
import asyncio
import functools
import importlib
import json
import logging
import logging.handlers
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bare_machine
import model_speed
import torch
import transformers

from agl import UsageError
from agl.plugin import find_device
from agl_conformance._checking import check, rules_of, subjects

# Each benchmark's flags at full size, and at a small one if it has one.
BENCHMARKS: dict[str, tuple[str, str | None]] = {
    "grpo_step": ("--shape qwen2.5-1.5b", "--shape tiny --groups 2 --prompt 40 --reply 8"),
    "grpo_step with large keys": (
        "--shape small-large-keys --max-gap 0.01 --reply 40",
        "--shape small-large-keys --max-gap 0.01 --groups 2 --prompt 40 --reply 8",
    ),
    "decode": ("--shape qwen2.5-1.5b --steps 128", "--shape tiny --steps 4 --rounds 1"),
    "training_pass": ("--shape qwen2.5-1.5b --rows 32", "--shape tiny --tokens 50 --rounds 1"),
    "training_pass on long rows": ("--shape qwen3-0.6b --tokens 16384 --rows 2 --rounds 2", None),
    "long_reply": ("", "--shape tiny --tokens 300"),
    "forward_passes": ("--shape qwen2.5-1.5b", "--rollouts 4 --tokens 200 --reply 5"),
    "hybrid_rows": (
        "--against=",
        "--against= --shape tiny-qwen3.5 --prompt 30 --reply 3 --rounds 1",
    ),
}
Row = tuple[str, bool, Any]
"""A check's name, whether it passed, and what it found."""


def device_suite(device: str) -> Iterator[Row]:
    (subject,) = subjects("device", device, {"lora": model_speed.HAS_PEFT}, None)
    for rule in rules_of("device"):
        result = check("device", rule, subject)
        yield f"device: {rule.name}", result.status == "passed", result.detail


def benchmarks(device: str, folder: Path, *, small: bool) -> Iterator[Row]:
    model = functools.cache(lambda shape: model_speed.save_model(shape, folder / shape))
    for case, sizes in BENCHMARKS.items():
        if (size := sizes[small]) is None:
            continue
        name = case.split()[0]
        dtype = "bfloat16" if name == "grpo_step" else find_device(device).dtype()
        benchmark, flags = (
            importlib.import_module(name),
            [f"--dtype={dtype}", *size.split()],
        )
        args = benchmark.parser().parse_args([f"--device={device}", *flags])
        title = " ".join([f"{name}.py", *flags])
        try:
            yield title, True, asyncio.run(benchmark.measure(model(args.shape), args))
        except Exception as error:  # the other checks still run
            traceback.print_exc()
            yield title, False, f"{type(error).__name__}: {error}".partition("\n")[0]


def markdown(about: dict[str, Any], rows: list[Row]) -> str:
    lines = [f"- {key}: {value}" for key, value in about.items() if value]
    lines += ["", "| check | passed | result |", "|---|---|---|"]
    for name, passed, found in rows:
        if isinstance(found, dict):
            found = ", ".join(f"{key} {value}" for key, value in found.items())
        lines.append(f"| `{name}` | {'yes' if passed else '**no**'} | {found} |")
    return "\n".join([*lines, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--small", action="store_true", help="seconds on a CPU; its figures mean little"
    )
    parser.add_argument("--report", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--json", action="store_true")
    args, began, rows = parser.parse_args(), time.monotonic(), []
    try:
        place = find_device(args.device).setup()
    except UsageError as error:
        parser.exit(2, f"{error}. To try the check itself: make gpu-check DEVICE=cpu SMALL=1\n")
    # A fast path that fails its own check says so, and gives way to a slower one.
    logging.getLogger("agl").addHandler(warnings := logging.handlers.BufferingHandler(10**6))
    about: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if place == "cuda" else args.device,
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "trains": "a LoRA adapter" if model_speed.HAS_PEFT else "all weights, since peft is absent",
    }
    args.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        for checks in (
            device_suite(args.device),
            benchmarks(args.device, Path(folder), small=args.small),
        ):
            for row in checks:
                rows.append(row)
                print(*row, file=sys.stderr, flush=True)
                about["stand-ins for"] = ", ".join(sorted(bare_machine.stood_in))
                about["warnings"] = " ".join(dict.fromkeys(r.getMessage() for r in warnings.buffer))
                about["seconds"] = round(time.monotonic() - began)
                args.report.write_text(
                    markdown(about, rows), encoding="utf-8"
                )  # in case it is cut off
    print(json.dumps(about | {"checks": rows}) if args.json else markdown(about, rows))
    sys.exit(not all(passed for _, passed, _ in rows))


if __name__ == "__main__":
    main()
