"""Chooses the engine that plays a simulated user. Its weights never change."""

import asyncio

from agl._contracts.capabilities import HasPolicies
from agl._contracts.chat import SIMULATED_USER
from agl._contracts.engine import Engine, TrainableEngine
from agl._contracts.errors import UsageError
from agl._gateway.helper_models import HelperModels
from agl._storage.lineage import base_model
from agl._training.options import CoreOptions


class UserModel:
    """Loads it at the first call, since most agents have no user.

    `chosen` says who plays the user, and `engine` runs `model`. They differ for a baseline.
    """

    def __init__(
        self, chosen: CoreOptions, models: HelperModels, engine: Engine, model: str, trains: bool
    ) -> None:
        self._chosen, self._models, self._engine, self._model = chosen, models, engine, model
        self._is_frozen = not (trains and isinstance(engine, TrainableEngine)) or (
            isinstance(engine, HasPolicies) and engine.policy_of(SIMULATED_USER) is None
        )
        self._lock = asyncio.Lock()
        self._loaded: Engine | UsageError | None = None

    async def __call__(self) -> Engine:
        async with self._lock:
            try:
                self._loaded = self._loaded or await self._load()
            except UsageError as error:
                self._loaded = UsageError(f"the simulated user's model (user_model): {error}")
        if isinstance(self._loaded, UsageError):
            raise self._loaded
        return self._loaded

    async def _load(self) -> Engine:
        chosen = self._chosen
        model = chosen.user_model or base_model(chosen.model)
        is_elsewhere = chosen.user_engine or chosen.user_endpoint
        if model == self._model and self._is_frozen and not is_elsewhere:
            return self._engine
        return await self._models.get(model, chosen.user_engine, chosen.user_endpoint)
