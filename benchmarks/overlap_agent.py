"""An agent of examples/prompt, which then waits for a slow tool."""

import math
import os
import random
import runpy
import time
from pathlib import Path

locate = runpy.run_path(str(Path(__file__).parents[1] / "examples/prompt/agent.py"))["locate"]


def solve(task: dict[str, str]) -> float:
    reward = locate(task)
    if task["waits"]:  # log-normal, with sigma 1 and this mean
        time.sleep(float(os.environ["TOOL_SECONDS"]) * math.exp(random.gauss(-0.5, 1)))
    return reward
