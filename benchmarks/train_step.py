"""A whole GRPO step, ours against TRL's GRPOTrainer, in turn on this machine."""

import argparse
import asyncio
import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import step_cases
from measuring import SMOL, Failed, Watched, peer, report, spread, train, watched

from agl.plugin import read_run


class Comparison:
    def __init__(self, case: str, args: argparse.Namespace, folder: Path, tokenizer: Any) -> None:
        self._args, self._folder = args, folder
        tasks = step_cases.tasks(case, tokenizer, args.tasks * (args.steps + 1), args.data)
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
        settings |= {"save_every": 1000, "kl_probe": 0}  # TRL does neither
        done = train("benchmarks/step_agent.py:solve", run, flags, settings)
        trained = [each for each in asyncio.run(read_run(run)) if each.rollout.trained]
        self._check(sum(len(c.response_ids) for each in trained for c in each.triplets), steps)
        return done

    def theirs(self, steps: int, setting: dict[str, Any]) -> Watched:
        args, folder = self._args, self._folder
        job = {"model": str(folder / "model"), "tasks": str(folder / "tasks.jsonl"), "steps": steps}
        job |= {"tasks_per_step": args.tasks, "device": args.device, "dtype": args.dtype}
        done = watched([self._python, "benchmarks/step_trl.py", json.dumps(job | setting)])
        self._check(done.last_json()["response_tokens"], steps)
        return done

    def their_best(self) -> dict[str, Any]:
        """Its sampler and its micro-batch are timed apart, and the faster of each is kept."""
        sampling, training = {}, {}
        for continuous, size in ((False, 1), (True, 8 if self._args.device != "cpu" else 4)):
            try:
                done = self.theirs(1, {"continuous": continuous, "micro_batch": size})
            except Failed as error:
                if not continuous:
                    raise
                print(f"TRL's continuous batching fails here:\n{error}", file=sys.stderr)
                continue
            sampling[continuous] = done.last_json()["generation_seconds"]
            training[size] = done.step_seconds()[0] - sampling[continuous]
        print(f"TRL's seconds by sampler {sampling}, by micro-batch {training}", file=sys.stderr)
        best = (min(times, key=times.__getitem__) for times in (sampling, training))
        return dict(zip(("continuous", "micro_batch"), best, strict=True))

    def measure(self) -> dict[str, Any]:
        setting, steps = self.their_best(), self._args.steps + 1
        pairs = [(self.ours(steps), self.theirs(steps, setting)) for _ in range(self._args.rounds)]
        ours, theirs = (
            [s for run in side for s in run.step_seconds()[1:]] for side in zip(*pairs, strict=True)
        )
        return {
            "ratio": spread([b / a for a, b in zip(ours, theirs, strict=True)]),
            "agl_seconds": round(median(ours), 2),
            "trl_seconds": round(median(theirs), 2),
            "agl_gb": max(run.peak_gb for run, _ in pairs),
            "trl_gb": max(run.peak_gb for _, run in pairs),
            "trl_setting": setting,
        }

    def _check(self, tokens: int, steps: int) -> None:
        if abs(tokens / (steps * self._tokens_a_step) - 1) > 0.01:
            sys.exit(f"one side trained on {tokens} tokens, not {steps * self._tokens_a_step}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(step_cases.CASES))
    parser.add_argument("--data", type=Path, help="Spider's folder (default: generated tables)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--tasks", type=int, default=1, help="groups in a step")
    parser.add_argument("--steps", type=int, default=2, help="timed in a round, after one more")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(step_cases.CASES):
        parser.error(f"no case {min(unknown)}: choose from {', '.join(step_cases.CASES)}")
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = step_cases.endless_model(SMOL, Path(scratch, "model"))
        cases = {c: Comparison(c, args, Path(scratch), tokenizer).measure() for c in args.cases}
    report(cases, args.json)
