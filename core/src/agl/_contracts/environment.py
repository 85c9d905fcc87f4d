"""An environment brings the agent's loop, and tasks and a reward where it has them."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Protocol, Self

from agl._contracts import registry
from agl._contracts.errors import UsageError, suggest
from agl._contracts.options import Options, parse
from agl._contracts.rollouts import Task

Split = Literal["train", "val"]


class Environment(Protocol):
    """For `--env KIND:NAME`, built as `Environment(NAME, env_args)`.

    The trainer builds one for the tasks, and each runner builds its own for the agent. A name or an
    argument that it does not know raises UsageError.
    """

    def tasks(self, split: Split) -> list[Task]:
        """The same in every process, and none in both splits. Empty if the user brings them."""
        ...

    def agent(self, reward: Callable[..., Any] | None) -> Callable[..., Any]:
        """An agent function. `reward` is the user's `--reward`, which takes (task, output).

        Raises UsageError if it needs a reward and gets none, or gets one that it would not use.
        """
        ...


class EnvironmentArgs(Options):
    """The `env_args` that an environment takes."""

    @classmethod
    def read(cls, args: Mapping[str, Any]) -> Self:
        """Raises UsageError for an unknown name or a bad value."""
        for name in args.keys() - cls.model_fields.keys():
            raise UsageError(f"unknown env_args.{name}: {suggest(name, cls.model_fields)}")
        return parse(cls, args)


def load_environment(env: str, args: Mapping[str, Any]) -> Environment:
    kind, _, name = env.partition(":")
    environment_class = registry.load_plugin("environment", kind)
    if not name.strip():
        raise UsageError(f"--env {env}: write it as {kind}:NAME")
    return environment_class(name, dict(args))
