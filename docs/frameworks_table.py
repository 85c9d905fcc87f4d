"""Rewrite the table in frameworks.md from the reports that `make test test-apart` leaves."""

import json
import re
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("frameworks.md")
REPORTS = PAGE.parents[1] / "build" / "conformance"
_HEAD = (
    "| framework | adapter | rules passed | not supported | tested with |\n|---|---|---|---|---|\n"
)


def row_start(adapter: str, kit: dict[str, Any]) -> str:
    """All of a row but its version, which moves with every release of the framework."""
    passed = sum(rule["status"] == "passed" for rule in kit["rules"])
    lacking = [rule["detail"] for rule in kit["rules"] if rule["status"] == "unsupported"]
    names = [rule["rule"] for rule in kit["rules"] if rule["status"] == "unsupported"]
    why = f"{', '.join(names)}: {'; '.join(dict.fromkeys(lacking))}" if names else ""
    return f"| {kit['title']} | `{adapter}` | {passed} of {len(kit['rules'])} | {why} |"


def _label(report: dict[str, Any]) -> str:
    return "--env " * (report["kind"] == "environment") + report["name"]


if __name__ == "__main__":
    paths = sorted([*REPORTS.glob("adapter-*.json"), *REPORTS.glob("environment-*.json")])
    reports = [json.loads(path.read_text()) for path in paths]
    rows = [
        f"{row_start(_label(report), kit)} {kit['library']} {kit['version']} |\n"
        for report in reports
        for kit in report["kits"]
    ]
    table = re.compile(re.escape(_HEAD) + r"(\|.*\n)*")
    PAGE.write_text(table.sub(lambda _: _HEAD + "".join(rows), PAGE.read_text()))
