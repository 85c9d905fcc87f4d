"""One GRPO step of Granite 350M inside Claude Code: python examples/coding/train.py RUN"""

import asyncio
import json
import sys
from pathlib import Path

from tasks import TASKS

import agl
from agl.plugin import read_run

HERE, run = Path(__file__).parent, Path(sys.argv[1])
trainer = agl.Trainer(
    config=HERE / "claude_small.yaml",
    reward=f"{HERE / 'reward.py'}:score",
    model="ibm-granite/granite-4.0-350m",
    run=run,
    steps=1,
    tasks_per_step=4,
    group_size=4,
)
trainer.fit(None, TASKS)
rollouts = asyncio.run(read_run(run))
calls = [call for rollout in rollouts for call in rollout.triplets]
counts = {
    "rollouts": len(rollouts),
    "solved": sum(each.rollout.reward == 1 for each in rollouts),
    "calls": len(calls),
    "later turns": sum(call.continues is not None for call in calls),
    "that continue their tokens": sum(bool(call.continues) for call in calls),
}
print(json.dumps(counts))
