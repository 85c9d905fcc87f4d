"""What verl's trainer, which runs in a Ray actor, tells AGL's. It imports nothing heavy."""

import asyncio
from dataclasses import dataclass
from typing import Any

NAME = "agl_mailbox"


@dataclass(frozen=True)
class Ready:
    sampler: Any


@dataclass(frozen=True)
class Asked:
    """verl wants rollouts of these tasks, by uid, or a validation."""

    step: int
    tasks: dict[str, int]
    validation: bool


@dataclass(frozen=True)
class Chosen:
    """The step trains on these tasks' rows. verl waits for our answer."""

    step: int
    uids: set[str]


class Mailbox:
    def __init__(self) -> None:
        self._letters: asyncio.Queue[Ready | Asked | Chosen] = asyncio.Queue()
        self._answers: asyncio.Queue[None] = asyncio.Queue()

    async def send(self, letter: Ready | Asked | Chosen) -> None:
        self._letters.put_nowait(letter)
        await self._answers.get()

    async def receive(self) -> Ready | Asked | Chosen:
        return await self._letters.get()

    async def answer(self) -> None:
        self._answers.put_nowait(None)
