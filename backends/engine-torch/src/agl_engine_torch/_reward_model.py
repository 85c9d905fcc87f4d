"""A Hugging Face reward model: a sequence classifier with one output."""

import json
from typing import Any

import torch
import transformers

from agl import UsageError
from agl.plugin import RequestError, find_device
from agl_engine_torch._model.source import pretrained


class RewardModel:
    """Without a chat template, it reads a text pair: the earlier messages, and the last reply."""

    def __init__(self, name: str, device_name: str) -> None:
        device = find_device(device_name)
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise UsageError(f"the reward model {name!r} cannot be read ({cause})") from None
        loader, dtype = transformers.AutoModelForSequenceClassification, device.dtype()
        self._model = pretrained(loader, name, getattr(torch, dtype)).to(device.setup()).eval()
        if (outputs := self._model.config.num_labels) != 1:
            raise UsageError(f"{name} has {outputs} outputs, and a reward model has one")
        own_limit = getattr(self._model.config, "max_position_embeddings", 2**31)
        self._limit = min(self._tokenizer.model_max_length, own_limit)

    @torch.inference_mode()
    def __call__(self, messages: list[dict[str, Any]]) -> float:
        turns = [{"role": each["role"], "content": _text(each)} for each in messages]
        if not turns:
            raise RequestError("the rollout made no model call")
        if self._tokenizer.chat_template:
            inputs = self._tokenizer.apply_chat_template(
                turns, return_tensors="pt", return_dict=True
            )
        else:
            *before, reply = (turn["content"] for turn in turns)
            inputs = self._tokenizer(["\n".join(before)], [reply], return_tensors="pt")
        if (length := inputs["input_ids"].shape[1]) > self._limit:
            raise RequestError(f"{length} tokens are more than the {self._limit} that it reads")
        return self._model(**inputs.to(self._model.device)).logits.item()


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, list):
        if any(part["type"] != "text" for part in content):
            raise RequestError("it reads text alone")
        content = "\n".join(part["text"] for part in content)
    calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or ()]
    return "\n".join(filter(None, [content, *calls]))
