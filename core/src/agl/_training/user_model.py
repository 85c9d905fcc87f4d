"""Chooses the engine that plays a simulated user. Its weights never change."""

import asyncio

from agl._contracts.capabilities import HasPolicies
from agl._contracts.chat import SIMULATED_USER
from agl._contracts.engine import Engine, TrainableEngine
from agl._contracts.errors import UsageError
from agl._gateway.helper_models import HelperModels
from agl._storage.lineage import base_model, locate
from agl._training.options import CoreOptions


class UserModel:
    """Loads it at the first call, since most agents have no user.

    `chosen` says who plays the user, and `engine` runs `model`. They differ for a baseline.
    """

    def __init__(
        self, chosen: CoreOptions, models: HelperModels, engine: Engine, model: str, trains: bool
    ) -> None:
        self._chosen, self._models, self._engine, self._model = chosen, models, engine, model
        self._changes = trains and isinstance(engine, TrainableEngine)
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
        if not is_elsewhere and model == self._frozen_model():
            return self._engine
        return await self._models.get(model, chosen.user_engine, chosen.user_endpoint)

    def _frozen_model(self) -> str | None:
        """The model with which the run's own engine would answer, if that one never changes."""
        engine = self._engine
        if not (isinstance(engine, HasPolicies) and engine.policy_of(SIMULATED_USER) is None):
            return None if self._changes else self._model
        # Under a run's policies lies the model that it began with.
        settings = found[0].record.get("settings", {}) if (found := locate(self._model)) else {}
        return settings["model"] if settings.get("policies") else self._model
