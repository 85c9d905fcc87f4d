"""The `agl` command. Results go to standard output, and all else to standard error."""

import argparse
import asyncio
import atexit
import contextlib
import dataclasses
import gc
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl._cli import doctor, output
from agl._cli.arguments import TRAIN_FLAGS, parse_arguments
from agl._cli.long_running import run_runners, until_stopped
from agl._contracts import registry
from agl._contracts.errors import AGLError, UsageError
from agl._contracts.masking import masked_settings
from agl._contracts.options import parse, reject_unknown
from agl._reports import run_contents
from agl._reports.stored_run import StoredRun
from agl._reports.transcripts import transcripts
from agl._runner.options import RunnerOptions
from agl._storage.opening import is_server, without_password
from agl._training.config import fold_dotted, parse_assignment, read_config
from agl._training.dataset_images import DatasetOptions
from agl._training.datasets import load_tasks
from agl._training.export import export
from agl._training.invocation import Invocation
from agl._training.plan import Program, take_environment
from agl._training.trainer import Trainer


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """A flag overrides `--set`, which overrides the config."""
    flags = {name: value for name in TRAIN_FLAGS if (value := vars(args).get(name)) is not None}
    settings = read_config(Path(args.config)) if args.config else {}
    settings |= dict(map(parse_assignment, args.set)) | flags
    if "dry_run" in settings:
        raise UsageError("dry_run is a flag, and no setting: pass --dry-run to agl train")
    return settings


def _tasks(path: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    return load_tasks(path, image_columns=parse(DatasetOptions, settings).image_columns)


def _train(args: argparse.Namespace) -> int:
    given = Invocation(args.agent, args.train, args.val, _settings(args)).merged_with_saved()
    if not (given.train or given.settings.get("env")):
        raise UsageError(
            "--train is required, unless --run names a run that remembers it, or --env has tasks "
            "(see agl train --help)"
        )
    args.agent, args.val = given.agent, given.val
    # Before the plugins are imported, which takes seconds.
    train = _tasks(given.train, given.settings) if given.train else None
    val = _tasks(given.val, given.settings) if given.val else None
    with contextlib.redirect_stdout(sys.stderr):
        trainer = Trainer(**given.settings, dry_run=args.dry_run)
        trainer._remember(given)
        result = trainer.fit(given.agent, train, val)
    if result.dry_run:
        _show(args, dataclasses.asdict(result), output.format_dry_run(result.dry_run))
        return 0
    evaluate = [args.agent] if args.agent else []
    if env := given.settings.get("env"):
        evaluate += ["--env", masked_settings(env)]
    for name in ("command", "reward", "config"):
        evaluate += [f"--{name}", getattr(args, name)] if getattr(args, name) else []
    for setting in args.set:
        key, _, value = setting.partition("=")
        evaluate += ["--set", masked_settings(f"{key}={without_password(value)}")]
    if args.algorithm and (args.set or args.config):  # or its settings would be unknown
        evaluate += ["--set", f"algorithm={args.algorithm}"]
    if args.endpoint:
        evaluate += ["--endpoint", args.endpoint.partition("?")[0]]
    if args.server or is_server(args.store):
        evaluate += ["--server", without_password(args.server or args.store)]
    if args.by:
        evaluate += ["--by", args.by]
    if rubric := given.settings.get("judge"):
        evaluate += ["--judge", rubric, "--judge-model", given.settings["judge_model"]]
        if url := given.settings.get("judge_endpoint"):
            evaluate += ["--judge-endpoint", url.partition("?")[0]]
        evaluate += ["--baseline", given.settings["model"]]
    if given.train or args.val:
        evaluate += ["--data", args.val or str(result.held_out or "TASKS.jsonl")]
    _show(args, dataclasses.asdict(result), output.format_training(result, evaluate))
    return 0


def _eval(args: argparse.Namespace) -> int:
    if not (args.data or _settings(args).get("env")):
        raise UsageError("--data is required, unless --env has tasks (see agl eval --help)")
    tasks = _tasks(args.data, _settings(args)) if args.data else None
    with contextlib.redirect_stdout(sys.stderr):
        trainer = Trainer(**_settings(args))
        trainer._remember(Invocation(args.agent, val=args.data))
        result = trainer.evaluate(args.agent, tasks, baseline=args.baseline, samples=args.samples)
    _show(args, dataclasses.asdict(result), output.format_evaluation(result))
    if result.error:
        raise AGLError(result.error)
    return 0 if result.succeeded else 1


def _run(args: argparse.Namespace) -> int:
    values = fold_dotted(_settings(args))
    del values["server"]
    env = take_environment(values)
    program = Program(args.agent, values.pop("command", None), values.pop("reward", None), **env)
    reject_unknown(values, [RunnerOptions])
    until_stopped(run_runners(program, args.server, parse(RunnerOptions, values)))
    return 0


def _status(args: argparse.Namespace) -> int:
    async def read() -> dict[str, Any]:
        async with StoredRun.open(args.run) as run:
            return (await run.reading()).summary()

    report = asyncio.run(read())
    _show(args, report, output.format_status(report))
    return 0


def _triplets(args: argparse.Namespace) -> int:
    async def print_all() -> None:
        if args.text:
            async for text in transcripts(args.run, args.mode, args.step):
                print(text)
            return
        async for row in run_contents.triplets(args.run, args.mode, args.step, args.images):
            print(json.dumps(row))

    asyncio.run(print_all())
    return 0


def _export(args: argparse.Namespace) -> int:
    asyncio.run(export(args.run, args.out, args.dtype, adapter=args.adapter))
    print(args.out)
    return 0


def _list_plugins(args: argparse.Namespace) -> int:
    found = registry.registry()
    names = {kind: sorted(targets) for kind, targets in found.targets.items()}
    _show(args, names, output.table([(k, ", ".join(v) or "none") for k, v in names.items()]))
    for name, error in found.broken.items():
        print(f"The plugin {name!r} is broken: {error}", file=sys.stderr)
    for kind, targets in names.items():
        for name in targets:
            try:
                registry.load_plugin(kind, name)
            except UsageError as error:
                print(f"Broken: {error}", file=sys.stderr)
    return 0


def _doctor(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        report = doctor.examine()
    _show(args, dataclasses.asdict(report), output.format_doctor(report))
    return 1 if any(gap.broken for gap in report.gaps) else 0


def _show(args: argparse.Namespace, fields: dict[str, Any], text: str) -> None:
    print(json.dumps(fields, default=str) if args.json else text, flush=True)


_HANDLERS = {
    "train": _train,
    "eval": _eval,
    "run": _run,
    "status": _status,
    "triplets": _triplets,
    "export": _export,
    "plugins": _list_plugins,
    "doctor": _doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    # Collecting garbage is a third of the time that torch takes to load, and to exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        if not args.plugin:
            return _HANDLERS[args.subcommand](args)
        until_stopped(args.plugin.run(args))
        return 0
    except AGLError as error:
        print(f"agl: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("agl: interrupted. Training resumes if you repeat its --run.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `agl triplets RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
