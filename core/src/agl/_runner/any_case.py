"""Spreadsheets capitalise column names, and an agent's `task["question"]` should still work."""

from typing import Any

import yaml

from agl._contracts.rollouts import Task


class _AnyCase(dict[str, Any]):
    """A key that it lacks stands for the one that differs from it only in letter case."""

    def _own(self, key: object) -> list[str]:
        return [name for name in self if str(name).lower() == str(key).lower()]

    def __missing__(self, key: str) -> Any:
        if len(own := self._own(key)) != 1:
            raise KeyError(key)
        return self[own[0]]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or len(self._own(key)) == 1

    def get(self, key: str, default: Any = None) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self[key] if key in self else default  # noqa: SIM401


# Or a prompt that shows the task as YAML would show the class's name.
yaml.Dumper.add_representer(_AnyCase, yaml.Dumper.represent_dict)
yaml.SafeDumper.add_representer(_AnyCase, yaml.SafeDumper.represent_dict)


def in_any_case(task: Task) -> Task:
    return task if all(key == key.lower() for key in task) else _AnyCase(task)
