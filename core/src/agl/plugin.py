"""The names of the core that a plugin may use. Those for serving HTTP are in `agl.serving`."""

import importlib
from typing import TYPE_CHECKING, Any

from agl._contracts import capabilities, lessons
from agl._contracts.adapter import Adapter, OpenSpan
from agl._contracts.algorithm import Algorithm, Run
from agl._contracts.chat import SIMULATED_USER, ChatRequest, Choice, Completion, Delta, Message
from agl._contracts.command import Command
from agl._contracts.device import Device
from agl._contracts.earnings import Earnings
from agl._contracts.engine import Engine, EngineSpec, Helper, TrainableEngine
from agl._contracts.environment import Environment, EnvironmentArgs, Split
from agl._contracts.errors import (
    EngineError,
    RequestError,
    StaleAttemptError,
    StoreUnavailableError,
)
from agl._contracts.executor import Executor, RunnerSpec
from agl._contracts.groups import GroupOptions, ScoredGroup, ScoredRollout, skip_reason
from agl._contracts.learner import Learner, Loss, Weights
from agl._contracts.loading import load_function
from agl._contracts.logger import Logger, LoggerSpec
from agl._contracts.masking import masked_settings
from agl._contracts.options import Options
from agl._contracts.registry import find_device, hookimpl, load_plugin, plugin_names
from agl._contracts.retries import TransientError, retrying
from agl._contracts.returns import Standing, are_equal, reaches, return_of, returns, worst_case
from agl._contracts.reward import Reward, RewardPart, ScoringError
from agl._contracts.rollouts import (
    Attempt,
    Claim,
    Filter,
    Outcome,
    Resource,
    Rollout,
    Sampling,
)
from agl._contracts.sampler import Sample, Sampler, TokenRequest
from agl._contracts.store import Store, StoreReader
from agl._contracts.trajectories import Span, Trajectory, Triplet
from agl._contracts.workspace import Workspace, Workspaces
from agl._reports.run_contents import read_run
from agl._reports.run_state import RunState
from agl._reports.stored_run import StoredRun
from agl._runner.fleet import Fleet, RunnerHandle
from agl._runner.loop import run_runner
from agl._storage.opening import without_password
from agl._tracing.genai import GenAIAdapter
from agl._tracing.patching import exclusive, traced
from agl._tracing.spans import start_span
from agl._training.dataset_images import png_url

if TYPE_CHECKING:
    from agl._gateway.scripted import ScriptedEngine
    from agl._training.config import parse_assignment, read_config
    from agl._training.datasets import load_tasks
    from agl._training.trainer import open_run

__all__ = [
    "SIMULATED_USER",
    "Adapter",
    "Algorithm",
    "Attempt",
    "ChatRequest",
    "Choice",
    "Claim",
    "Command",
    "Completion",
    "Delta",
    "Device",
    "Earnings",
    "Engine",
    "EngineError",
    "EngineSpec",
    "Environment",
    "EnvironmentArgs",
    "Executor",
    "Filter",
    "Fleet",
    "GenAIAdapter",
    "GroupOptions",
    "Helper",
    "Learner",
    "Logger",
    "LoggerSpec",
    "Loss",
    "Message",
    "OpenSpan",
    "Options",
    "Outcome",
    "RequestError",
    "Resource",
    "Reward",
    "RewardPart",
    "Rollout",
    "Run",
    "RunState",
    "RunnerHandle",
    "RunnerSpec",
    "Sample",
    "Sampler",
    "Sampling",
    "ScoredGroup",
    "ScoredRollout",
    "ScoringError",
    "ScriptedEngine",
    "Span",
    "Split",
    "StaleAttemptError",
    "Standing",
    "Store",
    "StoreReader",
    "StoreUnavailableError",
    "StoredRun",
    "TokenRequest",
    "TrainableEngine",
    "Trajectory",
    "TransientError",
    "Triplet",
    "Weights",
    "Workspace",
    "Workspaces",
    "are_equal",
    "capabilities",
    "exclusive",
    "find_device",
    "hookimpl",
    "lessons",
    "load_function",
    "load_plugin",
    "load_tasks",
    "masked_settings",
    "open_run",
    "parse_assignment",
    "plugin_names",
    "png_url",
    "reaches",
    "read_config",
    "read_run",
    "retrying",
    "return_of",
    "returns",
    "run_runner",
    "skip_reason",
    "start_span",
    "traced",
    "without_password",
    "worst_case",
]

# Every process imports this module, and few need these.
_LATER = {
    "ScriptedEngine": "agl._gateway.scripted",
    "load_tasks": "agl._training.datasets",
    "open_run": "agl._training.trainer",
    "parse_assignment": "agl._training.config",
    "read_config": "agl._training.config",
}


def __getattr__(name: str) -> Any:
    if name not in _LATER:
        raise AttributeError(f"module 'agl.plugin' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATER[name]), name)
