"""The models that a run calls besides its policy: judges, critics and candidates."""

import contextlib
from collections.abc import Callable

from agl._contracts.chat import ChatRequest, Completion
from agl._contracts.engine import Engine
from agl._gateway.budget import Meter

Builder = Callable[[str, str | None, str | None], Engine]
"""(model, engine, endpoint) to an engine that has not started."""


class MeteredEngine:
    def __init__(self, engine: Engine, meter: Meter) -> None:
        self._engine = engine
        self._meter = meter

    async def complete(self, request: ChatRequest) -> Completion:
        return await self._meter.complete(self._engine, request)


class HelperModels:
    def __init__(self, build: Builder) -> None:
        self._build = build
        self._started: dict[tuple[str, str | None, str | None], Engine] = {}

    async def get(self, model: str, engine: str | None, endpoint: str | None) -> Engine:
        if (key := (model, engine, endpoint)) not in self._started:
            built = self._started[key] = self._build(*key)
            try:
                await built.start()
            except Exception:  # or a second try would get an engine that never started
                await self.release(built)
                raise
        return self._started[key]

    async def release(self, engine: Engine) -> None:
        for key in [key for key, each in self._started.items() if each is engine]:
            await self._started.pop(key).close()

    async def close(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            while self._started:
                stack.push_async_callback(self._started.popitem()[1].close)
