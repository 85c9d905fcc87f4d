"""The settings that apply to each model call."""

from typing import Any

from pydantic import Field

from agl._contracts.images import MAX_STORED_BYTES
from agl._contracts.options import Options


class CallOptions(Options):
    max_tokens: int | None = Field(
        default=None,
        ge=1,
        description="Caps each reply. With no cap here or from the agent, a local model stops at "
        "512 tokens, or at 8,192 if it can think.",
    )
    max_calls: int = Field(default=100, ge=1, description="Caps the model calls of a rollout.")
    max_images: int = Field(
        default=100, ge=0, description="Caps the images in one call, its history included."
    )
    max_image_bytes: int = Field(
        default=10 * 2**20, ge=1, le=MAX_STORED_BYTES, description="Caps the file of each image."
    )
    max_image_pixels: int = Field(
        default=25_000_000, ge=1, le=80_000_000, description="Caps an image's width times height."
    )
    image_hosts: list[str] = Field(
        default=[],
        description="The hosts, as `name` or `name:port`, from which the gateway fetches an "
        "image's URL.",
    )
    chat_template_kwargs: dict[str, str | Any] = Field(
        default={},
        description="Variables for the chat template, such as `enable_thinking`. A request's own "
        "come first.",
    )
    reasoning_effort: str | None = Field(
        default=None,
        description="How long the model thinks, where the request does not say. `none` turns "
        "thinking off.",
    )
    budget: float | None = Field(default=None, gt=0, description="Dollars at which the run stops.")
    token_budget: int | None = Field(
        default=None, ge=1, description="Tokens, read and written, at which the run stops."
    )

    @property
    def request_defaults(self) -> dict[str, Any]:
        """The `extra` fields of every call to the run's model, unless the call sets them."""
        names = {"chat_template_kwargs", "reasoning_effort"}
        return {name: value for name, value in self.model_dump(include=names).items() if value}
