"""The parts that the setting `rewards` can add up."""

from agl.plugin import hookimpl


@hookimpl
def agl_rewards() -> dict[str, str]:
    return {
        "agent": "agl_rewards._agent:AgentReward",
        "rule": "agl_rewards._rule:Rule",
        "model": "agl_rewards._model:RewardModel",
        "judge": "agl_rewards._judge:Judge",
        "preference": "agl_rewards._preference:Preference",
    }
