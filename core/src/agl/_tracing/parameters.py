"""The `rollout` decorator, and what fills an agent's parameters."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from agl._contracts.errors import UsageError
from agl._contracts.prompts import PromptTemplate, as_format_string

F = TypeVar("F", bound=Callable[..., Any])


def rollout(function: F) -> F:
    """Mark a function as an agent: it takes a task, and returns a reward. It stays callable."""
    _parameters_after_task(function)
    return function


def _parameters_after_task(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or parameters[0].kind in (
        inspect.Parameter.KEYWORD_ONLY,
        inspect.Parameter.VAR_KEYWORD,
    ):
        raise UsageError(f"{name_of(function)} must take the task as its first parameter")
    return [p for p in parameters[1:] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def name_of(function: str | Callable[..., Any]) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", "agent")


def arguments_for(function: Callable[..., Any], resources: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {}
    for parameter in _parameters_after_task(function):
        if parameter.name in resources:
            arguments[parameter.name] = resources[parameter.name]
        elif parameter.default is parameter.empty:
            raise UsageError(
                f"{name_of(function)} has a parameter {parameter.name!r} that nothing fills: name "
                'it llm, or give it a default such as agl.PromptTemplate("Answer: {question}")'
            )
    return arguments


def prompts_of(function: Callable[..., Any]) -> dict[str, str]:
    """The templates that its parameters default to."""
    defaults = {each.name: each.default for each in _parameters_after_task(function)}
    return {
        k: as_format_string(v.template)
        for k, v in defaults.items()
        if isinstance(v, PromptTemplate)
    }
