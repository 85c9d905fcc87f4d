"""An environment becomes an agent."""

import gymnasium
from harness import evaluate, vllm_reply

from agl_environments import as_agent


def test_a_gymnasium_environment_is_played_and_a_bad_action_is_explained(server, tmp_path):
    moves = ["1", "down, I think", "1", "2", "2", "1", "2"]
    server.script = lambda body: vllm_reply(body, moves[len(body["messages"]) // 2 - 1])

    def lake():
        return gymnasium.make("FrozenLake-v1", is_slippery=False)

    stored = evaluate(as_agent(lake, system="Cross it.", parse=int), server, tmp_path)
    assert stored.result.mean_reward == 1
    told = [m["content"] for m in stored.trajectories[0].conversation() if m["role"] == "user"]
    assert told[:2] + told[3:] == ["0", "4", "8", "9", "10", "14"] and "not an action" in told[2]
    short = evaluate(as_agent(lake, system="Go.", parse=int, max_turns=3), server, tmp_path / "3")
    assert (short.result.mean_reward, short.result.mean_turns) == (0, 3)


def test_each_agent_has_its_own_conversation_and_reward(server, tmp_path):
    closed = []

    class Race:
        possible_agents = ("hare", "tortoise")

        def reset(self, seed, options):
            return {name: f"{options['cheer']} {name}" for name in self.possible_agents}, {}

        def step(self, actions):
            ended = {name: name == "hare" or len(actions) == 1 for name in actions}
            rewards = {name: 3 if name == "hare" else 0.5 for name in actions}
            return dict.fromkeys(actions, "On!"), rewards, ended, dict.fromkeys(actions, False), {}

        def close(self):
            closed.append(self)

    stored = evaluate(as_agent(Race), server, tmp_path, [{"cheer": "Go"}])
    assert [(t.agent, t.reward) for t in stored.triplets] == [
        ("hare", 3),
        ("tortoise", 1),
        ("tortoise", 1),
    ]
    assert stored.result.mean_reward == 2 and len(closed) == 1
    assert next(s.agent for s in stored.spans[0] if s.kind == "model") == "hare"  # at the gateway
    assert "hare" not in str(server.bodies[-1])
