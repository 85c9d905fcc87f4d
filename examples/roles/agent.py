"""Three agents read the same words. One must learn to pick the first number, and one the second.

Nothing but their own adapters can tell them apart. The third only watches.
"""

import re
from typing import Any

from agl_environments import as_agent


class Picking:
    possible_agents = ("first", "second", "witness")

    def reset(self, *, seed: int, options: dict[str, int]) -> tuple[dict[str, str], dict[str, Any]]:
        self.task = options
        question = "Pick {first} or {second}. Reply with that number alone.".format(**options)
        return dict.fromkeys(self.possible_agents, question), {}

    def step(self, actions: dict[str, str]) -> tuple[dict[str, Any], ...]:
        rewards = {
            name: float(re.findall(r"\d+", actions[name]) == [str(self.task[name])])
            for name in ("first", "second")
        }
        rewards["witness"] = sum(rewards.values()) / 2
        ended = dict.fromkeys(actions, True)
        return dict.fromkeys(actions, ""), rewards, ended, ended, {}

    def close(self) -> None:
        pass


solve = as_agent(Picking, system="Be brief.")
