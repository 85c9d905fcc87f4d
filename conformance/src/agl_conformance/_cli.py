"""The `agl-conformance` command."""

import argparse
import atexit
import gc
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agl import UsageError
from agl_conformance._checking import KINDS, about, check, rules_of, subjects

FORMAT = 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="agl-conformance", description="Check an AGL plugin.")
    parser.add_argument("kind", choices=KINDS, metavar="KIND", help=", ".join(KINDS))
    parser.add_argument("name", metavar="NAME", help="as `agl plugins` lists it, or module:Class")
    parser.add_argument("--kit", metavar="MODULE", help="instead of the one that the plugin names")
    parser.add_argument("--rule", action="append", default=[], help="check this rule alone")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, or url or model"
    )
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="default: conformance-KIND-NAME.json"
    )
    parser.add_argument("--json", action="store_true", help="print the report, and not a table")
    return parser


def _report(args: argparse.Namespace) -> dict[str, Any]:
    rules = rules_of(args.kind)
    if unknown := set(args.rule) - {rule.name for rule in rules}:
        names = ", ".join(rule.name for rule in rules)
        raise UsageError(f"unknown rule {min(unknown)!r}: choose from {names}")
    if not all("=" in setting for setting in args.set):
        raise UsageError("write each --set as key=value")
    settings = dict(setting.split("=", 1) for setting in args.set)
    chosen = [rule for rule in rules if rule.name in args.rule or not args.rule]
    kits: list[dict[str, Any]] = [
        about(subject) | {"rules": [vars(check(args.kind, rule, subject)) for rule in chosen]}
        for subject in subjects(args.kind, args.name, settings, args.kit)
    ]
    passed = all(rule["status"] != "failed" for kit in kits for rule in kit["rules"])
    return {"format": FORMAT, "kind": args.kind, "name": args.name, "passed": passed, "kits": kits}


def _table(report: dict[str, Any]) -> str:
    lines = []
    for kit in report["kits"]:
        version = f" ({kit['library']} {kit['version']})" if kit["library"] else ""
        lines += [f"{report['kind']} {kit['title']}{version}"]
        width = max(len(rule["rule"]) for rule in kit["rules"])
        for rule in kit["rules"]:
            status = "FAILED" if rule["status"] == "failed" else rule["status"]
            lines.append(f"  {rule['rule']:<{width}}  {status:<11}  {rule['promise']}")
            notes = {
                "why" if status == "unsupported" else "seen": rule["detail"],
                "fix": rule["fix"],
            }
            lines += [f"  {'':<{width}}  {label:>11}: {x}" for label, x in notes.items() if x]
        lines.append("")
    return "\n".join([*lines, "Conforms." if report["passed"] else "Does not conform."])


def main(argv: Sequence[str] | None = None) -> int:
    gc.set_threshold(20_000)  # libraries load faster
    atexit.register(gc.freeze)
    args = _parser().parse_args(argv)
    try:
        report = _report(args)
    except UsageError as error:
        print(f"agl-conformance: {error}", file=sys.stderr)
        return 2
    print(json.dumps(report) if args.json else _table(report))
    name = re.sub(r"[^\w.-]", "-", args.name)
    path = args.report or Path(f"conformance-{args.kind}-{name}.json")
    try:
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        print(f"agl-conformance: {path}: cannot be written ({error.strerror})", file=sys.stderr)
        return 2
    return 0 if report["passed"] else 1
