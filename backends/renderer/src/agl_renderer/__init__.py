"""Chat messages to tokens and back, for engines that take tokens and return tokens."""

from agl_renderer._chat import Chat, Sampled
from agl_renderer._renderer import Prompt, Renderer
from agl_renderer._schemas import JSON_LAYOUT, structured_outputs

__all__ = ["JSON_LAYOUT", "Chat", "Prompt", "Renderer", "Sampled", "structured_outputs"]
