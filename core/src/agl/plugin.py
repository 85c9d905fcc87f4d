"""Every name of the core that a plugin may use."""

from agl._agent import load_function
from agl._errors import EngineError, RequestError, StaleAttemptError, StoreUnavailableError
from agl._folder import Checkpoints
from agl._genai import GenAIAdapter
from agl._groups import GroupOptions, Scored, sides, sift
from agl._interfaces import (
    Adapter,
    Algorithm,
    Device,
    Engine,
    EngineSpec,
    Executor,
    RunnerSpec,
    Store,
    TokenLoss,
    TrainableEngine,
)
from agl._options import Options
from agl._patching import exclusive, traced
from agl._plugins import find_device, hookimpl, load_plugin, plugin_names
from agl._reports import read_run
from agl._retries import TransientError, retrying
from agl._returns import return_of, worst_case
from agl._run import Run
from agl._runner.fleet import Fleet, RunnerHandle
from agl._runner.loop import run_runner
from agl._stores import without_password
from agl._tracing import OpenSpan, start_span
from agl._types import (
    Attempt,
    ChatRequest,
    Choice,
    Claim,
    Completion,
    Delta,
    Filter,
    Outcome,
    Resource,
    Rollout,
    Sampling,
    Span,
    Trajectory,
    Triplet,
)

__all__ = [
    "Adapter",
    "Algorithm",
    "Attempt",
    "ChatRequest",
    "Checkpoints",
    "Choice",
    "Claim",
    "Completion",
    "Delta",
    "Device",
    "Engine",
    "EngineError",
    "EngineSpec",
    "Executor",
    "Filter",
    "Fleet",
    "GenAIAdapter",
    "GroupOptions",
    "OpenSpan",
    "Options",
    "Outcome",
    "RequestError",
    "Resource",
    "Rollout",
    "Run",
    "RunnerHandle",
    "RunnerSpec",
    "Sampling",
    "Scored",
    "Span",
    "StaleAttemptError",
    "Store",
    "StoreUnavailableError",
    "TokenLoss",
    "TrainableEngine",
    "Trajectory",
    "TransientError",
    "Triplet",
    "exclusive",
    "find_device",
    "hookimpl",
    "load_function",
    "load_plugin",
    "plugin_names",
    "read_run",
    "retrying",
    "return_of",
    "run_runner",
    "sides",
    "sift",
    "start_span",
    "traced",
    "without_password",
    "worst_case",
]
