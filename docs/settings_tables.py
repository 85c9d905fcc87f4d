"""Writes the tables in settings.md from the settings' own fields: python docs/settings_tables.py"""

import json
import re
import runpy
from pathlib import Path
from typing import Any

from agl._training.options import CoreOptions
from agl.plugin import load_plugin

PAGE = Path(__file__).with_name("settings.md")
# A table follows a line that names its plugin, and any whose settings it need not repeat.
_TABLE = re.compile(r"(?m)^<!-- settings of (\S+)(?: beyond (.+))? -->\n(?:\n(?:\|.*\n)+)?")


def fields_of(name: str) -> dict[str, Any]:
    kind, _, plugin = name.partition(":")
    if plugin == "verl":  # its algorithm imports only where verl is installed
        path = PAGE.parents[1] / "algorithms/verl/src/agl_algorithm_verl/_options.py"
        return runpy.run_path(str(path))["VerlOptions"].model_fields
    return (load_plugin(kind, plugin).Options if plugin else CoreOptions).model_fields


def row(key: str, field: Any) -> str:
    assert field.description, f"the setting {key} has no description"
    if field.is_required() or field.default in (None, [], {}):
        default = ""
    else:
        default = (
            f"`{field.default}`" if isinstance(field.default, str) else json.dumps(field.default)
        )
    fixed = " Fixed once a run has begun." * bool(field.frozen)
    return f"| `{key}` | {default} | {field.description}{fixed} |\n"


def table(found: re.Match[str]) -> str:
    head = found[0].partition("\n")[0]
    shown = {row(*each) for name in (found[2] or "").split() for each in fields_of(name).items()}
    rows = [text for each in fields_of(found[1]).items() if (text := row(*each)) not in shown]
    return f"{head}\n\n| key | default | meaning |\n|---|---|---|\n{''.join(rows)}"


def current() -> str:
    return _TABLE.sub(table, PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(current(), encoding="utf-8")
