"""Chat messages to tokens and back, for engines that take tokens and return tokens."""

from agl_renderer._renderer import Prompt, Renderer

__all__ = ["Prompt", "Renderer"]
