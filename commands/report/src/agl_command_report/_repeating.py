"""The commands that repeat a run."""

import json
import shlex
from typing import Any

from agl.plugin import StoredRun, masked_settings

_FLAGS = ("command", "env", "reward", "model", "endpoint", "algorithm", "steps", "minutes", "seed")
_FLAGS += ("judge", "judge_model", "judge_endpoint")


def training_command(run: StoredRun) -> str:
    """A run that Python started remembers only its settings."""
    if not (given := run.folder and run.folder.record.get("invocation")):
        settings = masked_settings(dict(run.settings))
        lines = "".join(f"    {name}={value!r},\n" for name, value in settings.items())
        return f"agl.Trainer(\n{lines}).fit(agent, train, val)"
    lines = [["agl", "train", *filter(None, [given["agent"]])]]
    lines += [[f"--{key}", given[key]] for key in ("train", "val") if given[key]]
    settings = masked_settings(given["settings"])
    for name in sorted(settings, key=lambda name: name not in _FLAGS):
        value = settings[name]
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        is_flag = name in _FLAGS and value is not None
        lines.append(
            [f"--{name.replace('_', '-')}", text] if is_flag else ["--set", f"{name}={text}"]
        )
    return " \\\n  ".join(map(shlex.join, lines))


def evaluation_command(evaluation: Any) -> str | None:
    """An evaluation does not remember its agent."""
    if not evaluation.model:
        return None
    flags = {"data": evaluation.data or "FILE", "model": evaluation.model}
    samples = evaluation.comparison.after.score.samples
    flags |= {"baseline": evaluation.baseline, "samples": samples > 1 and str(samples)}
    words = [word for name, value in flags.items() if value for word in (f"--{name}", value)]
    return shlex.join(["agl", "eval", "AGENT", *words])
