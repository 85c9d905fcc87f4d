"""An environment becomes an agent."""

import dataclasses
import json

import gymnasium
import numpy
import pytest
from harness import evaluate, showing, vllm_reply
from PIL import Image

from agl.plugin import GroupOptions, ScoredGroup, png_url, return_of
from agl_environments import as_agent
from agl_environments._observations import content_of


def test_a_gymnasium_environment_is_played_and_a_bad_action_is_explained(server, tmp_path):
    moves = ["1", "down, I think", "1", "2", "2", "1", "2"]
    server.script = lambda body: vllm_reply(body, moves[len(body["messages"]) // 2 - 1])

    def lake():
        return gymnasium.make("FrozenLake-v1", is_slippery=False)

    stored = evaluate(as_agent(lake, system="Cross it.", parse=int), server, tmp_path)
    assert stored.result.mean_reward == 1
    told = [m["content"] for m in stored.trajectories[0].conversation() if m["role"] == "user"]
    assert told[:2] + told[3:] == ["0", "4", "8", "9", "10", "14"] and "not an action" in told[2]
    short = evaluate(as_agent(lake, system="Go.", parse=int, max_turns=1), server, tmp_path / "1")
    assert (short.result.succeeded, short.result.mean_reward) == (1, 0)


class Walk:
    """Three steps to the goal, which cost 1, 2 and 3."""

    def reset(self, seed, options):
        self.place = 0
        return json.dumps(options["replies"]), {}

    def step(self, action):
        self.place += action
        return "On.", -self.place, self.place == 3, False, {"feedback": f"At {self.place}."}

    def close(self):
        pass


def as_told(body):
    replies = json.loads(body["messages"][0]["content"])
    return vllm_reply(body, replies[len(body["messages"]) // 2])


def test_a_steps_reward_reaches_its_call_and_babbling_never_dodges_one(server, tmp_path):
    server.script, plays = as_told, ["1?11", "????", "1???", "???1"]
    agent, tasks = as_agent(Walk, parse=int, max_turns=4), [{"replies": each} for each in plays]
    walker, *babblers = evaluate(
        agent, server, tmp_path, tasks, attempts=1, adapters=[]
    ).trajectories
    assert [call.step_reward for call in walker.triplets] == [-1, 0, -2, -3]
    assert return_of(walker.rollout) == -6
    told = [span.attributes["feedback"] for span in walker.spans if span.kind == "reward"]
    assert told == ["At 1.", "At 2.", "At 3."]
    assert [each.rollout.reason for each in babblers] == ["agent_error"] * 3
    assert "3 of 4 had no valid action" in babblers[-1].rollout.error


class Duel:
    """In each of two rounds, `left` takes its number from `right`."""

    possible_agents = ("left", "right")

    def reset(self, seed, options):
        self.rounds = 0
        return {name: json.dumps(options[name]) for name in self.possible_agents}, {}

    def step(self, actions):
        self.rounds += 1
        rewards = {"left": actions["left"], "right": -actions["left"] - actions["right"]}
        ended = dict.fromkeys(actions, self.rounds == 2)
        return dict.fromkeys(actions, "On."), rewards, ended, ended, {}

    def close(self):
        pass


@pytest.mark.parametrize("policy_of", [lambda call: "", lambda call: call.agent])
def test_each_agents_step_rewards_reach_its_own_calls(server, tmp_path, policy_of):
    server.script, task = as_told, {"left": "12", "right": "40"}
    stored = evaluate(as_agent(Duel, parse=int), server, tmp_path, [task], adapters=[])
    calls = [dataclasses.replace(call, policy=policy_of(call)) for call in stored.triplets]
    group = [dataclasses.replace(stored.trajectories[0], triplets=calls)]
    # The outcome counts at the last call.
    assert [
        (each.step_rewards[0], each.step_rewards[1] + each.reward)
        for (each,) in ScoredGroup(group, lambda call: True, GroupOptions()).subgroups
    ] == [(1, 2), (-5, -2)]
    assert stored.result.mean_reward == -2


def test_one_agents_babble_fails_the_episode_for_all(server, tmp_path):
    server.script, task = as_told, {"left": "111", "right": "0??"}
    agent = as_agent(Duel, parse=int, max_turns=3)
    stored = evaluate(agent, server, tmp_path, [task], attempts=1, adapters=[])
    assert "2 of 3 had no valid action" in stored.rollouts[0].error


FRAME = numpy.random.default_rng(0).integers(0, 256, (32, 40, 3), "uint8")
URL = png_url(Image.fromarray(FRAME))
IMAGE = {"type": "image_url", "image_url": {"url": URL}}


@pytest.mark.parametrize(
    "frame", [FRAME, FRAME / 255, FRAME.transpose(2, 0, 1), Image.fromarray(FRAME), URL, IMAGE]
)
def test_an_image_is_shown_as_one_wherever_it_stands(frame):
    assert content_of(frame) == [IMAGE]
    text = '{"goal": "Go.", "views": ["[image 1]", "[image 2]"], "board": [[1, 0], [0, 1]]}'
    observation = {"goal": "Go.", "views": (frame, frame), "board": numpy.eye(2, dtype="uint8")}
    assert content_of(observation) == [{"type": "text", "text": text}, IMAGE, IMAGE]


def test_the_model_gets_an_observations_images(server, tmp_path):
    class Screens(Walk):
        def reset(self, seed, options):
            return numpy.stack([FRAME] * 2), {}

        def step(self, action):
            return showing(URL, "Again?"), 1, False, False, {}

    server.script = lambda body: vllm_reply(body, "Yes.")
    stored = evaluate(as_agent(Screens, max_turns=2), server, tmp_path, adapters=[])
    assert [call.images for call in stored.triplets] == [[URL] * 2, [URL] * 3]
    assert server.bodies[-1]["messages"][-1]["content"] == showing(URL, "Again?")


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
