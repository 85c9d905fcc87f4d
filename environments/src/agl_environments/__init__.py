"""Environments as in Gymnasium, and a sandbox for the code that a model writes."""

from agl_environments._agent import as_agent
from agl_environments._code import CodeEnv
from agl_environments._sandbox import Execution, run_python
from agl_environments._user import SimulatedUser
from agl_environments._workspace import Workspace

__all__ = ["CodeEnv", "Execution", "SimulatedUser", "Workspace", "as_agent", "run_python"]
