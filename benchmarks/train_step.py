"""A whole GRPO step, ours against TRL's GRPOTrainer, in turn on this machine."""

import argparse
import asyncio
import contextlib
import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import step_cases
import vllm_server
from measuring import PLAIN_GRPO, SMOL, Failed, Watched, peer, report, spread, train, watched

from agl.plugin import read_run


class Comparison:
    def __init__(self, case: str, args: argparse.Namespace, folder: Path, tokenizer: Any) -> None:
        self._args, self._folder = args, folder
        # A GPU spends its first step on loading kernels. On a CPU that is lost in the step.
        self._steps = 1 if args.device == "cpu" else 3
        tasks = step_cases.tasks(case, tokenizer, args.tasks * self._steps, args.data)
        (folder / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
        _, reply_tokens, turns = step_cases.CASES[case]
        self._tokens_a_step = args.tasks * 8 * reply_tokens * turns
        names = [f"{name}=={metadata.version(name)}" for name in ("transformers", "peft", "torch")]
        self._python = peer("trl", "trl==1.20.0", *names[:2], torch=names[2].partition("+")[0])

    def ours(self, steps: int) -> Watched:
        args, run = self._args, Path(tempfile.mkdtemp(dir=self._folder))
        flags = ["--train", self._folder / "tasks.jsonl", "--model", self._folder / "model"]
        settings = {"steps": steps, "tasks_per_step": args.tasks, "learning_rate": 1e-6}
        settings |= {"device": args.device, "precision": args.dtype, "adapters": "[]"}
        settings |= PLAIN_GRPO | {"save_every": 1000, "kl_probe": 0}  # as TRL does
        done = train("benchmarks/step_agent.py:solve", run, flags, settings)
        trained = [each for each in asyncio.run(read_run(run)) if each.rollout.trained]
        tokens = sum(len(call.response_ids) for each in trained for call in each.triplets)
        self._check("AGL", tokens, steps)
        return done

    def theirs(self, steps: int, setting: dict[str, Any]) -> Watched:
        args, folder = self._args, self._folder
        job = {"model": str(folder / "model"), "tasks": str(folder / "tasks.jsonl"), "steps": steps}
        job |= {"tasks_per_step": args.tasks, "device": args.device, "dtype": args.dtype}
        job["vllm"] = args.server
        if args.server:  # as TRL does when the weights change
            vllm_server.clear_cache(args.server)
        done = watched([self._python, "benchmarks/step_trl.py", json.dumps(job | setting)])
        self._check("TRL", done.last_json()["response_tokens"], steps)
        return done

    def first_round(self) -> tuple[dict[str, Any], float, float]:
        """TRL's faster sampler and faster micro-batch, their seconds together, and their memory."""
        sampling, training, memory = {}, {}, {}
        larger = 4 if self._args.device == "cpu" else 8
        trials = [(False, 1), (not self._args.server, larger)]
        if self._args.micro_batch:
            trials = [(False, self._args.micro_batch)]
        for continuous, size in trials:
            try:
                done = self.theirs(self._steps, {"continuous": continuous, "micro_batch": size})
            except Failed as error:
                if not continuous:
                    raise
                print(f"TRL's continuous batching fails here:\n{error}", file=sys.stderr)
                continue
            seconds = done.last_json()["generation_seconds"]
            sampling[continuous] = min(seconds, sampling.get(continuous, seconds))
            training[size], memory[size] = done.step_seconds()[-1] - seconds, done.peak_gb
        print(
            f"TRL's seconds by sampler {sampling}, by micro-batch {training}; GB {memory}",
            file=sys.stderr,
        )
        continuous, size = (min(times, key=times.__getitem__) for times in (sampling, training))
        setting = {"continuous": continuous, "micro_batch": size}
        return setting, sampling[continuous] + training[size], memory[size]

    def measure(self) -> dict[str, Any]:
        runs = [self.ours(self._steps)]
        setting, seconds, memory = self.first_round()
        theirs = [seconds]
        for _ in range(self._args.rounds - 1):
            runs.append(self.ours(self._steps))
            done = self.theirs(self._steps, setting)
            theirs, memory = theirs + done.step_seconds()[-1:], done.peak_gb
        ours = [run.step_seconds()[-1] for run in runs]
        return {
            "ratio": spread([b / a for a, b in zip(ours, theirs, strict=True)]),
            "agl_seconds": round(median(ours), 2),
            "trl_seconds": round(median(theirs), 2),
            "agl_gb": max(run.peak_gb for run in runs),
            "trl_gb": memory,
            "trl_setting": setting,
        }

    def _check(self, side: str, tokens: int, steps: int) -> None:
        if abs(tokens / (steps * self._tokens_a_step) - 1) > 0.01:
            sys.exit(f"{side} trained on {tokens} tokens, not {steps * self._tokens_a_step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(step_cases.CASES))
    parser.add_argument("--data", type=Path, help="Spider's folder (default: generated tables)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--tasks", type=int, default=1, help="groups in a step")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--micro-batch", type=int, help="TRL's, in place of a search")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--vllm", action="store_true", help="TRL samples on vLLM's CPU server")
    vllm_server.add_flags(parser)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(step_cases.CASES):
        parser.error(f"no case {min(unknown)}: choose from {', '.join(step_cases.CASES)}")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = step_cases.endless_model(SMOL, model := Path(scratch, "model"))
        server = vllm_server.serving(model, args) if args.vllm else contextlib.nullcontext()
        with server as args.server:
            cases = {c: Comparison(c, args, Path(scratch), tokenizer).measure() for c in args.cases}
    report(cases, args.json)
