"""A sampler for verl on plain transformers. It is slow, and takes one call at a time."""

import asyncio
from collections.abc import Iterable
from typing import Any

import ray
import torch
import transformers
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

_NAME = "agl_transformers_{}"


class Server:
    def __init__(self, path: str) -> None:
        self._model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        self._step: int | None = None
        self._awake = asyncio.Event()

    async def load(self, weights: dict[str, torch.Tensor], step: int | None) -> None:
        self._model.load_state_dict(weights)
        self._step = step
        self._awake.set()

    async def sleep(self) -> None:
        self._awake.clear()

    async def wake_up(self) -> None:
        self._awake.set()

    async def abort_all_requests(self, **_: Any) -> None:
        """A call never yields, so none is in flight."""

    resume_generation = abort_all_requests

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], **_: Any
    ) -> TokenOutput:
        await self._awake.wait()
        ids, logprobs = self._sample(prompt_ids, sampling_params)
        about = {"stop_reason": "completed", "extra_fields": {"global_steps": self._step}}
        return TokenOutput(token_ids=ids, log_probs=logprobs, **about)

    @torch.inference_mode()
    def _sample(self, unread: list[int], settings: dict[str, Any]) -> tuple[list[int], list[float]]:
        ids, logprobs, cache = [], [], None
        draws, temperature = (
            torch.Generator().manual_seed(settings["seed"]),
            settings["temperature"],
        )
        nucleus: Any = transformers.TopPLogitsWarper(settings["top_p"])
        for _ in range(settings["max_tokens"]):
            output = self._model(torch.tensor([unread]), past_key_values=cache, logits_to_keep=1)
            scores = (output.logits[0] / (temperature or 1)).log_softmax(-1)
            weights = (nucleus(None, scores) if settings["top_p"] < 1 else scores).exp()
            token = int(weights.multinomial(1, generator=draws) if temperature else scores.argmax())
            ids.append(token)
            logprobs.append(float(scores[0, token]))
            if token in settings["stop_token_ids"]:
                break
            unread, cache = [token], output.past_key_values
        return ids, logprobs


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        name = self._server_address = _NAME.format(self.replica_rank)
        server: Any = (
            ray.remote(Server).options(name=name, num_cpus=0).remote(self.model_config.path)
        )
        self._server_handle, self.servers = server, [server]


class Adapter(BaseRollout):
    """The trainer's end, which sends the server its weights."""

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass

    async def update_weights(  # type: ignore[override]
        self, weights: Iterable[tuple[str, torch.Tensor]], global_steps: int | None = None, **_: Any
    ) -> None:
        server: Any = ray.get_actor(_NAME.format(torch.distributed.get_rank()))
        await server.load.remote({name: each.detach() for name, each in weights}, global_steps)
