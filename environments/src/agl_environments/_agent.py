"""Makes an agent of an environment: the model reads each observation, and replies to act."""

import contextlib
import functools
import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import openai

import agl
from agl_environments._observations import content_of

_PLAYER = "player"


class _SingleAgentEnv:
    """A Gymnasium environment, as a PettingZoo parallel one with one agent."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def reset(self, **arguments: Any) -> list[dict[str, Any]]:
        return [{_PLAYER: part} for part in self._env.reset(**arguments)]

    def step(self, actions: dict[str, Any]) -> list[dict[str, Any]]:
        return [{_PLAYER: part} for part in self._env.step(actions[_PLAYER])]


def as_agent(
    make_env: Callable[[], Any],
    *,
    system: str | Mapping[str, str] = "",
    parse: Callable[[str], Any] = str,
    max_turns: int = 10,
) -> Callable[[dict[str, Any], agl.LLM], float]:
    """An agent that plays one episode for each task, and earns the sum of its rewards.

    The task is `reset`'s `options`. An environment with `possible_agents` follows PettingZoo's
    parallel interface: each agent has its own conversation, `system` entry and reward.
    `parse` turns a reply into an action. If it raises ValueError, the model reads why, and the
    rollout fails if its turns then run out.
    """
    if max_turns < 1:
        raise agl.UsageError("max_turns must be 1 or more")

    def play(task: dict[str, Any], llm: agl.LLM) -> float:
        with contextlib.closing(make_env()) as env:
            players = env if hasattr(env, "possible_agents") else _SingleAgentEnv(env)
            returns = _episode(players, task, llm, system, parse, max_turns)
        if isinstance(players, _SingleAgentEnv):
            return 0.0  # its steps' rewards are the whole return
        # The outcome is added to every agent's return, so subtract it: each keeps only its own.
        team = fmean(returns.values())
        for name in returns:
            agl.emit_reward(-team, "less the outcome", agent=str(name))
        return team

    return play


def _episode(
    env: Any,
    task: dict[str, Any],
    llm: agl.LLM,
    system: str | Mapping[str, str],
    parse: Callable[[str], Any],
    max_turns: int,
) -> dict[str, float]:
    """Emits each step's rewards, and returns their sum for each agent that acted."""
    # The rollouts of a group are compared, so they must start alike.
    seed = task.get("seed", zlib.crc32(json.dumps(task, sort_keys=True).encode()))
    seen, _ = env.reset(seed=int(seed), options=task)
    returns, chats, actions, lost_turns = defaultdict(float), {}, {}, 0
    for _ in range(max_turns):
        complaints = {}
        for name, observation in seen.items():
            opening = system if isinstance(system, str) else system.get(name)
            chat = chats.setdefault(name, [{"role": "system", "content": opening}] * bool(opening))
            chat.append({"role": "user", "content": content_of(observation)})
            with agl.agent(str(name)):
                chat.append({"role": "assistant", "content": _reply(llm, chat)})
            try:
                actions[name] = parse(chat[-1]["content"])
            except ValueError as error:
                complaints[name] = f"That is not an action: {error}"
        if seen := complaints:
            lost_turns += 1
            continue
        with agl.span("step"):
            observations, rewards, ended, cut, infos = env.step(actions)
        for name, reward in rewards.items():
            returns[name] += float(reward)
            agent = None if isinstance(env, _SingleAgentEnv) else str(name)
            agl.emit_reward(float(reward), "step", agent, infos.get(name, {}).get("feedback"))
        actions = {}
        if not (seen := {k: v for k, v in observations.items() if not (ended[k] or cut[k])}):
            break
    if seen and lost_turns:  # or invalid actions would avoid the cost of a step
        raise RuntimeError(
            f"the turns ran out, and {lost_turns} of {max_turns} had no valid action"
        )
    return {name: returns[name] for name in chats}


@functools.cache
def _client(base_url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=base_url, api_key="unset")


def _reply(llm: agl.LLM, messages: list[Any]) -> str:
    """Through OpenAI's client, whose calls tell the gateway which agent makes them."""
    chat = _client(llm.base_url).with_options(api_key=llm.api_key).chat
    return (
        chat.completions.create(model=llm.model, messages=messages).choices[0].message.content or ""
    )
