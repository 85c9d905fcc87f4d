"""For a command that serves HTTP, as `agl serve` and `agl ui` do. Other plugins need none of it."""

from agl._contracts.background import background_tasks
from agl._contracts.rollouts import Mode, RolloutStatus
from agl._gateway.server_protocol import ServerProtocol
from agl._gateway.service import AddsRoutes, HTTPService
from agl._storage.opening import open_store

__all__ = [
    "AddsRoutes",
    "HTTPService",
    "Mode",
    "RolloutStatus",
    "ServerProtocol",
    "background_tasks",
    "open_store",
]
