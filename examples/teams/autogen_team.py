"""An AutoGen team: a writer drafts a slogan, and an editor shortens it."""

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from brevity import reward

client = OpenAIChatCompletionClient(model="gpt-4.1-mini")


async def solve(task: dict[str, str]) -> float:
    # Agents remember their conversation, so each rollout builds its own.
    writer = AssistantAgent("writer", client, system_message="You write slogans.")
    editor = AssistantAgent("editor", client, system_message="Make the slogan shorter.")
    team = RoundRobinGroupChat([writer, editor], max_turns=2)
    result = await team.run(task=f"Write a slogan about {task['topic']}.")
    return reward(result.messages[-1].to_text(), task["topic"])
