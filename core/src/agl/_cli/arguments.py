"""The flags of `agl`. One that is a setting takes its help from the setting's field."""

import argparse
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from agl._contracts.command import Command
from agl._contracts.errors import UsageError
from agl._contracts.registry import load_plugin, missing_package, plugin_names
from agl._training.options import CoreOptions

# Flags that are settings too, each with its metavar.
RUNNER_FLAGS = {
    "command": "PROGRAM",
    "env": "KIND:NAME",
    "reward": "FILE:FUNCTION",
    "runners": "N",
    "max_runners": "N",
    "queue": "NAME",
}
EVAL_FLAGS = {"model": "MODEL", "run": "DIR", "endpoint": "URL", "store": "URL", "server": "URL"}
EVAL_FLAGS |= RUNNER_FLAGS | {"timeout": "SECONDS", "attempts": "N", "device": "NAME", "seed": "N"}
EVAL_FLAGS |= {"by": "COLUMN", "judge": "RUBRIC", "judge_model": "MODEL", "judge_endpoint": "URL"}
TRAIN_FLAGS = EVAL_FLAGS | {"algorithm": "NAME", "steps": "N", "minutes": "N"}
TRAIN_FLAGS |= {"agent_match": "REGEX"}
_OTHER_HELP = {
    "command": "A program to run as the agent. It reads the task on standard input.",
    "env": "An environment, in place of AGENT: mcp:SERVER, reasoning-gym:NAME or verifiers:ID.",
    "reward": "Scores a command's or an environment's output: function(task, output). Or `otlp`.",
    "server": "An `agl serve` to keep rollouts in. With no AGENT, runners come through it.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """`subcommand` is the name that was chosen, and `plugin` its Command if it is a plugin's."""
    parser = _Parser(prog="agl", description="Train AI agents as they already are.")
    commands = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")

    def command(name: str, summary: str, plugin: Command | None = None) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(plugin=plugin)
        return sub

    train = command("train", "improve an agent's model from its reward")
    train.add_argument("--train", metavar="FILE", help="the tasks to learn from")
    train.add_argument("--val", metavar="FILE", help="held-out tasks to measure on")
    train.add_argument(
        "--dry-run",
        action="store_true",
        help="try a few tasks on a scripted model, and keep nothing",
    )
    evaluate = command("eval", "score an agent and a model on a dataset")
    evaluate.add_argument("--data", metavar="FILE", help="the tasks, unless --env has its own")
    evaluate.add_argument("--baseline", metavar="MODEL", help="compare with this model")
    evaluate.add_argument(
        "--samples",
        type=int,
        default=1,
        metavar="K",
        help="tries at each task, for pass@K and pass^K",
    )
    runner = command("run", "run an agent on the rollouts that a server hands out")
    runner.add_argument("--server", required=True, metavar="URL", help="its token is in AGL_TOKEN")
    for sub, flags in ((train, TRAIN_FLAGS), (evaluate, EVAL_FLAGS), (runner, RUNNER_FLAGS)):
        sub.add_argument(
            "agent", nargs="?", metavar="AGENT", help="file.py:function or module:function"
        )
        for name, metavar in flags.items():
            sub.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=_help_for(name))
        sub.add_argument("--config", metavar="FILE", help="settings, in YAML or TOML")
        sub.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="one setting"
        )

    status = command("status", "show how far a run is, and what became of its rollouts")
    triplets = command("triplets", "print a run's model calls as JSONL")
    triplets.add_argument("--mode", choices=("train", "val", "eval"), help="only these rollouts")
    triplets.add_argument("--step", type=int, metavar="N", help="only this step")
    form = triplets.add_mutually_exclusive_group()
    form.add_argument(
        "--text", action="store_true", help="print prompts and replies as text, in place of JSONL"
    )
    form.add_argument(
        "--images", type=Path, metavar="DIR", help="write the images that the rows refer to here"
    )
    exporter = command("export", "write a run's model as a Hugging Face folder")
    for sub in (status, triplets, exporter):
        sub.add_argument("run", type=Path, metavar="RUN", help="a run folder")
    exporter.add_argument("out", type=Path, metavar="OUT", help="a new folder")
    exporter.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        help="default: float32; the others take half the room",
    )
    exporter.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone")
    plugins = command("plugins", "list the installed plugins")
    doctor = command("doctor", "check the installation, and say how to mend it")
    for sub in (train, evaluate, status, plugins, doctor):
        sub.add_argument("--json", action="store_true", help="print one JSON object")
    if (chosen := next(iter(argv), "")) in commands.choices:
        return parser.parse_args(argv)
    others = set(plugin_names("command")) - commands.choices.keys()
    others |= {chosen} if missing_package("command", chosen) else set()  # loading names the package
    # A plugin's command is imported only if it is chosen, or if all are to be listed.
    for name in sorted(others & {chosen} or others):
        with contextlib.nullcontext() if name == chosen else contextlib.suppress(UsageError):
            plugin: Command = load_plugin("command", name)()
            plugin.add_arguments(command(name, plugin.__doc__ or "", plugin))
    return parser.parse_args(argv)


def _help_for(name: str) -> str:
    if not (field := CoreOptions.model_fields.get(name)):
        return _OTHER_HELP[name]
    has_default = not field.is_required() and field.default is not None
    return f"{field.description}" + f" Default: {field.default}." * has_default
