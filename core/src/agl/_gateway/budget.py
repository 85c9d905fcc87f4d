"""Counts the tokens and the money that a run's models use, against its budgets."""

from collections.abc import Callable
from dataclasses import dataclass

from agl._contracts.capabilities import Streams
from agl._contracts.chat import ChatRequest, Completion, Delta
from agl._contracts.engine import Engine
from agl._contracts.errors import AGLError, UsageError


class BudgetError(AGLError):
    """The run has used what it was allowed."""


@dataclass
class Meter:
    budget: float | None = None
    token_budget: int | None = None
    cost: float = 0.0
    tokens: int = 0
    save: Callable[[float, int], None] = lambda cost, tokens: None

    async def complete(
        self, engine: Engine, request: ChatRequest, on_delta: Callable[[Delta], None] | None = None
    ) -> Completion:
        """Calls in flight are not stopped, so a run can end over its budget by that much."""
        for name, used, limit in (
            ("budget", self.cost, self.budget),
            ("token_budget", self.tokens, self.token_budget),
        ):
            if limit is not None and used >= limit:
                raise BudgetError(
                    f"the run has used {used:g} of its {name} of {limit:g}: raise that, and "
                    "repeat the command to go on"
                )
        if on_delta and isinstance(engine, Streams):
            completion = await engine.stream(request, on_delta)
        else:
            completion = await engine.complete(request)
        if completion.cost is None and self.budget is not None:
            raise UsageError("budget counts dollars, and the model has no price: use token_budget")
        self.cost += completion.cost or 0.0
        self.tokens += completion.prompt_tokens + completion.completion_tokens
        self.save(self.cost, self.tokens)
        return completion
