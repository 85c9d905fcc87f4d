"""Reads settings from a file and from the command line."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from agl._contracts.errors import UsageError
from agl._training.text_files import read_text


def fold_dotted(values: Mapping[str, Any]) -> dict[str, Any]:
    """A key such as `verl.trainer.nnodes` is an entry of the mapping `verl`."""
    whole = {key: value for key, value in values.items() if "." not in key}
    for key, value in values.items():
        name, dot, entry = key.partition(".")
        if dot:
            if not isinstance(mapping := whole.get(name) or {}, Mapping):
                raise UsageError(f"setting {key}: {name} is given as text too; give one or other")
            whole[name] = {**mapping, entry: value}
    return whole


def read_config(path: Path) -> dict[str, Any]:
    suffix = path.suffix.lower()
    if suffix not in (".yaml", ".yml", ".toml"):
        raise UsageError(f"{path}: a config must be a .yaml or .toml file")
    text = read_text(path)
    try:
        values = tomllib.loads(text) if suffix == ".toml" else yaml.load(text, _UniqueKeyLoader)
    except (tomllib.TOMLDecodeError, yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path}: not valid ({' '.join(str(error).split())})") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path}: a config must map setting names to values")
    return {str(key).replace("-", "_"): value for key, value in (values or {}).items()}


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses duplicate keys. PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} sets {key.value!r} again")
        return super().construct_mapping(node, deep)


def parse_assignment(text: str) -> tuple[str, Any]:
    """`key=value` from the command line. The value stays text until its setting's type reads it."""
    key, separator, value = text.partition("=")
    if not separator:
        raise UsageError(f"--set {text}: write it as key=value")
    return key.strip().replace("-", "_"), None if value.lower() in ("null", "none") else value
