"""Two agents on the OpenAI Agents SDK: a writer drafts a slogan, and an editor shortens it."""

from agents import Agent, Runner
from brevity import reward

writer = Agent(name="writer", instructions="You write slogans.")
editor = Agent(name="editor", instructions="Make the slogan shorter.")


async def solve(task: dict[str, str]) -> float:
    draft = await Runner.run(writer, f"Write a slogan about {task['topic']}.")
    final = await Runner.run(editor, draft.final_output)
    return reward(final.final_output, task["topic"])
