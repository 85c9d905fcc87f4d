"""Spreadsheets capitalise column names, and an agent's `task["question"]` should still work."""

from typing import Any

import yaml

from agl._contracts.rollouts import Task


class _CaseInsensitiveDict(dict[str, Any]):
    """A missing key matches the one key that differs from it only in letter case."""

    def _matching(self, key: object) -> list[str]:
        return [name for name in self if str(name).lower() == str(key).lower()]

    def __missing__(self, key: str) -> Any:
        if len(keys := self._matching(key)) != 1:
            raise KeyError(key)
        return self[keys[0]]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or len(self._matching(key)) == 1

    def get(self, key: str, default: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self[key] if key in self else default  # noqa: SIM401


# Or a prompt that shows the task as YAML would show the class's name.
yaml.Dumper.add_representer(_CaseInsensitiveDict, yaml.Dumper.represent_dict)
yaml.SafeDumper.add_representer(_CaseInsensitiveDict, yaml.SafeDumper.represent_dict)


def case_insensitive(task: Task) -> Task:
    return task if all(key == key.lower() for key in task) else _CaseInsensitiveDict(task)
