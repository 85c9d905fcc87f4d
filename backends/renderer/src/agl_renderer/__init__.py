"""Chat messages to tokens and back, for engines that take tokens and return tokens."""

from agl_renderer._chat import Chat
from agl_renderer._engine import PairedEngine, SamplingEngine
from agl_renderer._families import ChatFormat
from agl_renderer._lark import JSON_LAYOUT
from agl_renderer._renderer import Prompt, Renderer
from agl_renderer._schemas import structured_outputs
from agl_renderer._vision import Vision

__all__ = [
    "JSON_LAYOUT",
    "Chat",
    "ChatFormat",
    "PairedEngine",
    "Prompt",
    "Renderer",
    "SamplingEngine",
    "Vision",
    "structured_outputs",
]
