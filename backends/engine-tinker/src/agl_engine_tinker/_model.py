"""The weights on the server, which the sampler and the learner share."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from agl import UsageError
from agl.plugin import EngineSpec
from agl_engine_tinker._checkpoint import UNNAMED, Checkpoint
from agl_engine_tinker._options import TinkerOptions
from agl_engine_tinker._service import Service
from agl_engine_tinker._training_client import TrainingClient
from agl_renderer import Chat

SERVER_PIN = "tinker server"  # no hub name has a space


class RemoteModel:
    """The first user to open it starts a session, and the last to close it ends that."""

    def __init__(self, spec: EngineSpec, options: TinkerOptions) -> None:
        self._spec = spec
        self.origin = origin = Checkpoint.saved_in(Path(spec.model))
        """The checkpoint that the spec's model is, unless it is a base model."""
        pins = {origin.base_model: origin.revision} if origin and origin.revision else {}
        base = origin.base_model if origin else None
        self.chat = Chat(spec.model, options.context_length, {**pins, **spec.pins}, base=base)
        if self.chat.adapter and not origin:
            raise UsageError(
                f"{spec.model} was not trained on Tinker, which takes no uploads: use the torch "
                f"engine, or start from {self.chat.base}"
            )
        server = spec.endpoint or (origin and origin.server) or spec.pins.get(SERVER_PIN)
        self._lacks_server = server == UNNAMED and not os.environ.get("TINKER_BASE_URL")
        self.service = Service(None if server == UNNAMED else server, options.tinker_outage_seconds)
        self.adapter: TrainingClient | None = None
        self.version = 0
        self.lock = asyncio.Lock()
        """Held while the weights change, and while a sampling call is sent."""
        self.calls: set[asyncio.Future[Any]] = set()
        """The sampling calls in flight."""
        self.sampling_client: Any = None
        """For the current weights. None until the sampler next needs one."""
        self._users: set[object] = set()

    async def open(self, user: object) -> None:
        if not self._users:
            await self._connect()
        self._users.add(user)

    def close(self, user: object) -> None:
        self._users.discard(user)
        if not self._users:
            self.service.close()

    @contextlib.asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """Sampling calls in flight finish first, and new ones wait."""
        async with self.lock:
            if self.calls:
                await asyncio.wait(self.calls)
            self.sampling_client = None
            yield

    async def _connect(self) -> None:
        service, chat, origin = self.service, self.chat, self.origin
        if self._lacks_server:
            raise UsageError(
                f"{self._spec.model} was trained on a Tinker server of your own: name it with "
                "--endpoint or TINKER_BASE_URL, or use the torch engine"
            )
        chat.context = min(chat.context, await service.open(chat.base) or chat.context)
        if origin:
            self.adapter = await TrainingClient.restored(service, origin.state, optimizer=False)
