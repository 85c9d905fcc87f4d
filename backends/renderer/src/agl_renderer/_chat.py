"""A model's tokenizer, chat template and context length."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agl.plugin import RequestError
from agl_renderer import _saving
from agl_renderer._files import ModelFiles
from agl_renderer._renderer import Renderer
from agl_renderer._vision import Vision


class Chat(ModelFiles):
    """Building one reads a model's config and tokenizer, and no weights."""

    def __init__(
        self,
        model: str,
        context_length: int | None = None,
        pins: Mapping[str, str] | None = None,
        *,
        base: str | None = None,
    ) -> None:
        """`pins` are the spec's. `base` names the model that the folder `model` was tuned from."""
        super().__init__(model, pins or {}, base)
        own_limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        self.context: int = min(filter(None, (context_length, own_limit)), default=2**31)
        self.renderer = Renderer(self.tokenizer, self.end_ids)
        self.end_ids = self.renderer.end_ids
        if Vision.supports(self):
            self.renderer.text_only_reason = (
                "the vllm, verl and tinker paths take only text: use the torch engine, or "
                "--endpoint to evaluate"
            )
        # So that a saved or exported model has the template that it was trained on.
        self.tokenizer.chat_template = self.renderer.chat_template

    def save(self, folder: Path, request_defaults: Mapping[str, Any] | None = None) -> None:
        """Write what another program needs to prompt and stop as we do. Save the weights first."""
        _saving.save_tokenizer(self.tokenizer, folder, request_defaults or {})
        ends = sorted(self.end_ids, key=lambda id: (id != self.renderer.turn_end, id))
        _saving.save_configs(self.generation_config, ends, folder)

    def room(self, tokens: int) -> int:
        """How many more fit in the context. Raises RequestError if none does."""
        if tokens >= self.context:
            message = f"the prompt has {tokens} tokens, and the context holds {self.context}"
            raise RequestError(message, "context_length_exceeded")
        return self.context - tokens
