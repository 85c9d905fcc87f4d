"""The plugin template's sample agents, with Pydantic AI's own tracing in place of its adapter."""

import runpy
from pathlib import Path

from pydantic_ai import Agent

Agent.instrument_all()
template = Path(__file__).parents[2] / "examples/plugin-template/src/agl_adapter_pydantic_ai"
samples = runpy.run_path(str(template / "_samples.py"))
globals().update({name: value for name, value in samples.items() if not name.startswith("_")})
