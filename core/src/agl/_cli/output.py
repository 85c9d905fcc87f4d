"""Results as text for people."""

import json
import os
import shlex
import shutil
import sysconfig
from typing import Any

from agl._cli.doctor import Report
from agl._contracts.returns import Standing, are_equal
from agl._reports.agreement import Agreement
from agl._reports.breakdown import ConstantAnswer, ValueScore
from agl._reports.scores import Change, JudgedChange, Score
from agl._training.dry_run import DryRunResult
from agl._training.evaluation import ChangedTask, EvalMetrics, EvalResult
from agl._training.fitting import TrainResult
from agl._training.progress import duration

_MOST_VALUES = 50


def table(rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"  {label:<{width}}  {value}".rstrip() for label, value in rows)


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "none"


def _tasks(count: int) -> str:
    return f"{count} task{'s' * (count != 1)}"


def _score(score: Score) -> str:
    mean = "no score" if score.mean_reward is None else f"{score.mean_reward:.3f}"
    total = score.tasks * score.samples
    whole = _tasks(score.tasks)
    if score.samples > 1:
        whole = f"{total} rollouts of {whole}"
    if score.scored == total and not score.failed:
        return f"{mean} on {whole}"
    text = f"{mean} on {score.scored} of {whole}"
    text += f"; failed: {_counts(score.failures)}" * bool(score.failed)
    return text + f"; {score.unfinished} unfinished" * bool(score.unfinished)


def _change(change: Change | None, *, is_by_value: bool = False) -> list[tuple[str, str]]:
    if change is None:
        return []
    interval = f"paired 95% interval {change.low:+.3f} to {change.high:+.3f}"
    interval += f", over {change.pairs} values" * is_by_value
    rows = [("change", f"{change.difference:+.3f} ({interval})")]
    if isinstance(change, JudgedChange):
        counts = f"{change.wins} wins, {change.ties} ties, {change.losses} losses"
        rows.append(("", f"preferred by the judge: {counts}"))
        if change.is_much_longer:
            longer = f"the winning replies are {change.length_ratio:.1f} times as long"
            rows.append(("", f"{longer}, and judges tend to favour length: read some"))
    return rows


def _as_change(fields: dict[str, Any] | None) -> Change | None:
    return (JudgedChange if "wins" in fields else Change)(**fields) if fields else None


def _agreement(found: Agreement | None) -> list[tuple[str, str]]:
    if found is None:
        return []
    pairs = f"{found.agreed} of {found.agreed + found.tied + found.disagreed} pairs"
    return [("judge", f"agrees with people on {pairs}, and calls {found.tied} a tie")]


def _constant(found: ConstantAnswer | None) -> list[tuple[str, str]]:
    if found is None:
        return []
    answer = _printable(
        json.dumps(found.answer[:40] + "..." * (len(found.answer) > 40), ensure_ascii=False)
    )
    return [("constant", f"always {answer} would be right on {found.share:.1%} of the tasks")]


def _by_value(scores: dict[str, ValueScore]) -> list[str]:
    def means(own: ValueScore) -> str:
        after = "no score" if own.after is None else f"{own.after:.3f}"
        return after if own.before is None else f"{own.before:.3f} to {after}"

    def label(value: str) -> str:
        """Both ends of a long one, since paths differ only in theirs."""
        text = _printable(" ".join(value.split()))
        return text if len(text) <= 40 else f"{text[:12]}...{text[-25:]}"

    rows = [
        (label(value), f"{means(own)} on {_tasks(own.tasks)}")
        for value, own in list(scores.items())[:_MOST_VALUES]
    ]
    if (more := len(scores) - len(rows)) > 0:
        rows.append(("", f"and {more} more, which --json lists"))
    return [f"\n{table(rows)}"] if rows else []


def _program() -> str:
    """How to call `agl` from here: `make demo` runs it from an environment that is not active."""
    ours = shutil.which("agl", path=sysconfig.get_path("scripts"))
    if ours in (None, shutil.which("agl")):
        return "agl"
    return str(ours).removeprefix(os.getcwd() + os.sep)


def _verdict(result: TrainResult) -> list[str]:
    if not (result.before and result.after):
        return []
    sentences, change = [], result.change
    before, after = (Standing(s.mean_reward or 0, s.failed) for s in (result.before, result.after))
    if not before < after:
        sentences.append("The result is no better than the start.")
    elif are_equal([before.mean, after.mean]):
        sentences.append("The mean is the same, and fewer tasks fail.")
    elif change and change.low <= 0:
        sentences.append("The gain may be chance: its interval reaches zero.")
    if result.best_step == 0:
        sentences.append("No checkpoint beat the model that the run began with.")
    elif result.best_step not in (None, result.step):
        best = shlex.quote(f"{result.run}@{result.best_step}")
        sentences.append(f"The best checkpoint is step {result.best_step}: use --model {best}")
        if gain := result.best_change:
            sentences.append(
                f"\nIt gained {gain.difference:+.3f} ({gain.low:+.3f} to {gain.high:+.3f}, "
                "allowing for having picked the best)."
            )
    return ["\n" + " ".join(sentences).replace(" \n", "\n")] if sentences else []


def format_training(result: TrainResult, evaluate: list[str]) -> str:
    """`evaluate` holds the arguments of `agl eval` for the same agent, except `--model`."""
    run = str(result.run)
    rows = [("score", "not measured: pass --val")]
    if result.before and result.after:
        rows = [("before", _score(result.before)), ("after", _score(result.after))]
        rows += _change(result.change, is_by_value=bool(result.by))
    rows += _agreement(result.agreement)
    commands = [
        ["eval", *evaluate, "--model", run],
        ["ui", run],
        ["host", run],
        ["export", run, f"{run}-model"],
    ]
    return "\n".join(
        [
            f"\nTrained to step {result.step} in {duration(result.seconds)}.\n",
            table([*rows, *_constant(result.constant), ("model", result.model or run)]),
            *_by_value(result.by),
            *_verdict(result),
            *(
                f"\nLikely cause: {_printable(each.evidence)}.\nTry: {each.advice}."
                for each in result.why_no_gain
            ),
            *(f"\n{name}:\n{_printable(text)}" for name, text in result.prompts.items()),
            *(
                f"\nLessons{f' for {agent!r}' * bool(agent)}:\n{_printable(text)}"
                for agent, text in result.lessons.items()
            ),
            "\nNext:",
            *(f"  {shlex.join([_program(), *command])}" for command in commands),
        ]
    )


def format_dry_run(result: DryRunResult) -> str:
    rows = [("reward", _score(result.score).replace(" task", " rollout"))]
    for name, count in result.calls.items():
        fate = "would be trained" if name in result.selected else "left out by --agent-match"
        rows.append((f"agent {name}", f"{count} calls, {fate}"))
    for name, description in result.tools.items():
        rows.append((_printable(f"tool {name}"), _printable(" ".join(description.split()))[:70]))
    if result.missing:
        rows.append(("to train", f"install {' and '.join(result.missing)}, which check the rest"))
    head = "Dry run: the replies were scripted, so the reward says nothing about a model."
    tail = (
        "\n\nTraining will call these tools hundreds of times: point them at a test system first."
    )
    return f"{head}\n\n{table(rows)}{tail * bool(result.tools)}"


def format_doctor(report: Report) -> str:
    sections = {
        "Installed": [("python", report.python), *report.packages.items()],
        "Frameworks": list(report.frameworks.items()),
        "Devices": list(report.devices.items()),
    }
    parts = [f"{title}\n{table(rows) if rows else '  none'}" for title, rows in sections.items()]
    gaps = "\n".join(f"  {gap.problem}\n    {gap.fix}" for gap in report.gaps)
    return "\n\n".join([*parts, f"To mend\n{gaps}" if gaps else "Nothing to mend."])


def _printable(text: str) -> str:
    """Escapes control characters, which a model's reply could use to control the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


_METRICS = {
    "success_rate": ("success rate", "{:.1%}"),
    "pass_at_k": ("pass@{}", "{:.1%}"),
    "pass_hat_k": ("pass^{}", "{:.1%}"),
    "mean_turns": ("mean turns", "{:.2f}"),
    "valid_tool_calls": ("valid tool calls", "{:.1%}"),
    "prompt_tokens": ("tokens read", "{:.0f} a task"),
    "completion_tokens": ("tokens written", "{:.0f} a task"),
    "latency": ("latency", "{:.2f} s a task"),
    "cost": ("cost", "${:.4f}"),
}


def _metric(of: EvalMetrics, name: str) -> str:
    value = getattr(of, name)
    return "none" if value is None else _METRICS[name][1].format(value)


def _changed_tasks(label: str, tasks: list[ChangedTask]) -> list[tuple[str, str]]:
    rows = [(label, _tasks(len(tasks)) + ("; --json lists them all" * (len(tasks) > 5)))]
    for each in tasks[:5]:
        task = _printable(json.dumps(each.task, ensure_ascii=False))
        rows.append(("", f"row {each.row}, {each.before:g} to {each.after:g}: {task:.70}"))
    return rows


def format_evaluation(result: EvalResult) -> str:
    rows, baseline = [("mean reward", _score(result))], result.baseline
    if result.by and result.interval:
        low, high = result.interval
        rows.append(("", f"95% interval {low:.3f} to {high:.3f}, over {len(result.by)} values"))
    if baseline:
        rows += [("baseline", _score(baseline))]
        rows += _change(result.change, is_by_value=bool(result.by))
    rows += _constant(result.constant)
    is_judged = isinstance(result.change, JudgedChange)
    for name, (label, _) in _METRICS.items():
        if is_judged and name in ("success_rate", "pass_at_k", "pass_hat_k"):
            continue  # a judge says which is better, and not whether either is right
        if any(getattr(each, name) is not None for each in (result, baseline or result)):
            other = f" (baseline {_metric(baseline, name)})" if baseline else ""
            rows.append((label.format(result.samples), _metric(result, name) + other))
    if baseline:
        rows += _changed_tasks("fixed", result.fixed) + _changed_tasks("broken", result.broken)
    return "\n".join([table(rows), *_by_value(result.by)])


def _task_counts(counts: dict[str, int] | None) -> list[tuple[str, str]]:
    names = {"newly_failed": "newly failing", "wrong": "still wrong"}
    shown = {names.get(kind, kind): count for kind, count in (counts or {}).items() if count}
    return [("tasks", _counts(shown))] if shown else []


def _findings(scores: dict[str, Any]) -> list[tuple[str, str]]:
    """What follows the score of a validation or an evaluation."""
    change = _as_change(scores["change"])
    rows = _change(change, is_by_value=bool(scores["by"]))
    rows += [] if isinstance(change, JudgedChange) else _task_counts(scores["task_counts"])
    if own := ", ".join(f"{name} {mean:+.3f}" for name, mean in scores["agent_rewards"].items()):
        rows.append(("agents", _printable(own)))
    return rows + _constant(scores["constant"] and ConstantAnswer(**scores["constant"]))


def _step_control(found: dict[str, Any] | None) -> list[tuple[str, str]]:
    if found is None:
        return []
    text = f"step {found['step']} moved {found['step_kl']:.2g} nats a token"
    if found["rate_factor"] is not None:
        text += f", at {found['rate_factor']:.2g} times the learning rate"
    return [("step size", f"{text}; steps undone: {found['steps_undone']}")]


def _recorded(each: dict[str, Any]) -> list[tuple[str, str]]:
    score = Score(**each["score"])
    mean = "no reward yet" if score.mean_reward is None else f"{score.mean_reward:.3f}"
    counts = f"{score.scored} of {score.tasks} conversations have their reward"
    return [("recorded", _printable(each["model"] or "")), ("", f"{mean}; {counts}")]


def format_status(report: dict[str, Any]) -> str:
    since, error = report["since"], report["error"]
    state = report["state"] + f" since {since}" * bool(since) + f": {error}" * bool(error)
    rows = [("state", _printable(state)), ("step", str(report["step"]))]
    rows += [(name, _counts(report[name])) for name in ("rollouts", "dropped", "failures")]
    if scores := report["validation"]:
        rows.append(
            ("validation", ", ".join(f"{s['mean_reward']:.3f} at {s['step']}" for s in scores))
        )
        rows += _findings(report)
    rows += _step_control(report["step_control"])
    rows += _agreement(report["agreement"] and Agreement(**report["agreement"]))
    for each in report["evaluations"]:
        if report["hosted"]:
            rows += _recorded(each)
            continue
        state = each["state"] + f": {each['error']}" * bool(each["error"])
        about = (each["model"], each["data"] and f"on {each['data']}", f"({state})")
        rows += [("evaluation", _printable(" ".join(filter(None, about))))]
        rows += [("", _score(Score(**each["score"])))]
        if baseline := each["baseline_score"]:
            rows += [
                ("baseline", f"{_score(Score(**baseline))}, by {each['baseline'] or 'a model'}")
            ]
        rows += _findings(each)
    if (share := report["exact_continuation"]) is not None:
        rows.append(("turns", f"{share:.0%} continue their history's tokens exactly"))
    rows += [("checkpoint", path) for path in report["checkpoints"]]
    for finding in report["diagnosis"]:
        rows += [("diagnosis", finding["evidence"]), ("", f"try: {finding['advice']}")]
    return table(rows)
