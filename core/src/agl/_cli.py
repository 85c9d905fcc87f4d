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
from typing import Any, NoReturn

from agl import _doctor, _plugins, _reports, _screens
from agl._assembly import Program
from agl._datasets import load_tasks
from agl._errors import AGLError, UsageError
from agl._export import export
from agl._options import RunnerOptions, parse, parse_assignment, read_config, reject_unknown
from agl._stores import TOKEN_VARIABLE, is_server, without_password
from agl._trainer import Trainer
from agl._transcripts import transcripts

# Each is a setting too, and so may stand in a config.
_RUNNER_FLAGS = {
    "command": ("PROGRAM", "a program to run as the agent; it reads the task on standard input"),
    "reward": ("FILE:FUNCTION", "scores the command's output: function(task, output); or otlp"),
    "runners": ("N", "runner processes (default: 1)"),
    "max_runners": ("N", "add runners up to this many while rollouts wait"),
    "queue": ("NAME", "pairs a run with its runners on a server (default: default)"),
}
_SHARED_FLAGS = {
    "model": ("MODEL", "a hub name, a model folder or a run folder"),
    "run": ("DIR", "the run folder; training again in it resumes"),
    "endpoint": ("URL", "an OpenAI-compatible server that has MODEL"),
    "store": ("URL", "where rollouts are kept (default: SQLite in the run folder)"),
    "server": ("URL", "an `agl serve` to keep rollouts in; with no AGENT, runners come through it"),
    **_RUNNER_FLAGS,
    "timeout": ("SECONDS", "for one attempt (default: 600)"),
    "attempts": ("N", "tries at a rollout that crashes or times out (default: 3)"),
    "device": ("NAME", "the hardware to use (default: auto)"),
    "seed": ("N", "default: 0"),
}
_TRAIN_FLAGS = {
    "algorithm": ("NAME", "default: grpo"),
    "steps": ("N", "default: 100"),
    "agent_match": ("REGEX", "train only the calls of agents whose name matches"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="agl", description="Train AI agents as they already are.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, handler: Any, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(handler=handler)
        return sub

    train = command("train", _train, "improve an agent's model from its reward")
    train.add_argument("--train", required=True, metavar="FILE", help="the tasks to learn from")
    train.add_argument("--val", metavar="FILE", help="held-out tasks to measure on")
    train.add_argument(
        "--dry-run",
        action="store_true",
        help="try a few tasks on a scripted model, and keep nothing",
    )
    evaluate = command("eval", _eval, "score an agent and a model on a dataset")
    evaluate.add_argument("--data", required=True, metavar="FILE", help="the tasks")
    evaluate.add_argument("--baseline", metavar="MODEL", help="compare with this model")
    runner = command("run", _run, "run an agent on the rollouts that a server hands out")
    runner.add_argument("--server", required=True, metavar="URL", help="its token is in AGL_TOKEN")
    for sub, flags in (
        (train, _SHARED_FLAGS | _TRAIN_FLAGS),
        (evaluate, _SHARED_FLAGS),
        (runner, _RUNNER_FLAGS),
    ):
        sub.add_argument(
            "agent", nargs="?", metavar="AGENT", help="file.py:function or module:function"
        )
        for name, (metavar, summary) in flags.items():
            sub.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=summary)
        sub.add_argument("--config", metavar="FILE", help="settings, in YAML or TOML")
        sub.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="one setting"
        )

    server = command("serve", _serve, "serve a store and the gateway to trainers and runners")
    server.add_argument(
        "--store", default="sqlite:///runs/server.db", metavar="URL", help="default: %(default)s"
    )
    server.add_argument("--host", default="127.0.0.1", help="any but loopback needs AGL_TOKEN")
    server.add_argument("--port", type=int, default=4747, metavar="N", help="default: %(default)s")
    server.add_argument("--grpc-port", type=int, metavar="N", help="also take OTLP over gRPC")
    server.add_argument(
        "--alert-webhook", metavar="URL", help="told of each rollout that is given up"
    )
    server.add_argument("--otlp-export", metavar="URL", help="an OTLP/HTTP collector for the spans")

    status = command("status", _status, "show how far a run is, and what became of its rollouts")
    triplets = command("triplets", _triplets, "print a run's model calls as JSONL")
    triplets.add_argument("--mode", choices=("train", "val", "eval"), help="only these rollouts")
    triplets.add_argument("--step", type=int, metavar="N", help="only this step")
    triplets.add_argument(
        "--text", action="store_true", help="print prompts and replies as text, in place of JSONL"
    )
    exporter = command("export", _export, "write a run's model as a Hugging Face folder")
    viewer = command("ui", _ui, "show a run in the browser, live")
    viewer.add_argument("--host", default="127.0.0.1", help="any but loopback needs AGL_TOKEN")
    viewer.add_argument("--port", type=int, metavar="N", help="default: 4748, or any that is free")
    for sub in (status, triplets, exporter, viewer):
        sub.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    exporter.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    plugins = command("plugins", _list_plugins, "list the installed plugins")
    doctor = command("doctor", _examine, "check the installation, and say how to mend it")
    for sub in (train, evaluate, status, plugins, doctor):
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _trainer(args: argparse.Namespace) -> Trainer:
    flags = {name: getattr(args, name, None) for name in (*_SHARED_FLAGS, *_TRAIN_FLAGS, "config")}
    given = {name: value for name, value in flags.items() if value is not None}
    settings = dict(map(parse_assignment, args.set)) | given
    if "dry_run" in settings:
        raise UsageError("dry_run is a flag, and no setting: pass --dry-run to agl train")
    return Trainer(**settings, dry_run=getattr(args, "dry_run", False))


def _train(args: argparse.Namespace) -> int:
    # Before the plugins are imported, which takes seconds.
    train, val = load_tasks(args.train), load_tasks(args.val) if args.val else None
    with contextlib.redirect_stdout(sys.stderr):
        result = _trainer(args).fit(args.agent, train, val)
    if result.dry_run:
        _show(args, dataclasses.asdict(result), _screens.rehearsed(result.dry_run))
        return 0
    evaluate = [args.agent] if args.agent else []
    for name in ("command", "reward", "config"):
        evaluate += [f"--{name}", getattr(args, name)] if getattr(args, name) else []
    for setting in args.set:
        key, _, value = setting.partition("=")
        evaluate += ["--set", f"{key}={without_password(value)}"]
    if args.algorithm and (args.set or args.config):  # or its settings would be unknown
        evaluate += ["--set", f"algorithm={args.algorithm}"]
    if args.endpoint:
        evaluate += ["--endpoint", args.endpoint.partition("?")[0]]
    if args.server or is_server(args.store):
        evaluate += ["--server", without_password(args.server or args.store)]
    evaluate += ["--data", args.val or "TASKS.jsonl"]
    _show(args, dataclasses.asdict(result), _screens.trained(result, evaluate))
    return 0


def _eval(args: argparse.Namespace) -> int:
    tasks = load_tasks(args.data)
    with contextlib.redirect_stdout(sys.stderr):
        result = _trainer(args).evaluate(args.agent, tasks, baseline=args.baseline)
    _show(args, dataclasses.asdict(result), _screens.evaluated(result))
    if result.error:
        raise AGLError(result.error)
    return 0 if result.succeeded else 1


def _serve(args: argparse.Namespace) -> int:
    from agl import _daemons

    flags = {name: value for name, value in vars(args).items() if name != "handler"}
    service = _daemons.Service(**flags, token=os.environ.get(TOKEN_VARIABLE))
    _daemons.until_stopped(_daemons.serve(service))
    return 0


def _ui(args: argparse.Namespace) -> int:
    from agl import _daemons

    token = os.environ.get(TOKEN_VARIABLE)
    _daemons.until_stopped(_daemons.ui(args.run, args.host, args.port, token))
    return 0


def _run(args: argparse.Namespace) -> int:
    from agl import _daemons

    values = read_config(Path(args.config)) if args.config else {}
    values |= dict(map(parse_assignment, args.set))
    values |= {name: value for name in _RUNNER_FLAGS if (value := getattr(args, name)) is not None}
    program = Program(args.agent, values.pop("command", None), values.pop("reward", None))
    reject_unknown(values, [RunnerOptions])
    _daemons.until_stopped(_daemons.run(program, args.server, parse(RunnerOptions, values)))
    return 0


def _status(args: argparse.Namespace) -> int:
    report = asyncio.run(_reports.status(args.run))
    _show(args, report, _screens.status(report))
    return 0


def _triplets(args: argparse.Namespace) -> int:
    async def print_all() -> None:
        if args.text:
            async for text in transcripts(args.run, args.mode, args.step):
                print(text)
            return
        async for row in _reports.triplets(args.run, args.mode, args.step):
            print(json.dumps(row))

    asyncio.run(print_all())
    return 0


def _export(args: argparse.Namespace) -> int:
    asyncio.run(export(args.run, args.out))
    print(args.out)
    return 0


def _list_plugins(args: argparse.Namespace) -> int:
    registry = _plugins.registry()
    names = {kind: sorted(targets) for kind, targets in registry.targets.items()}
    _show(args, names, _screens.table([(k, ", ".join(v) or "none") for k, v in names.items()]))
    for name, error in registry.broken.items():
        print(f"The plugin {name!r} is broken: {error}", file=sys.stderr)
    for kind, targets in names.items():
        for name in targets:
            try:
                _plugins.load_plugin(kind, name)
            except UsageError as error:
                print(f"Broken: {error}", file=sys.stderr)
    return 0


def _examine(args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):
        report = _doctor.examine()
    _show(args, dataclasses.asdict(report), _screens.examined(report))
    return 1 if any(gap.broken for gap in report.gaps) else 0


def _show(args: argparse.Namespace, fields: dict[str, Any], text: str) -> None:
    print(json.dumps(fields, default=str) if args.json else text, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    # Collecting garbage is a third of the time that torch takes to load, and to exit.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    try:
        args = _parser().parse_args(argv)
        return args.handler(args)
    except AGLError as error:
        print(f"agl: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("agl: interrupted. Training resumes if you repeat its --run.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `agl triplets RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
