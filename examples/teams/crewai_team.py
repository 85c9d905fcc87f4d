"""A CrewAI crew: a writer drafts a slogan, and an editor shortens it."""

from brevity import reward
from crewai import LLM, Agent, Crew, Task

llm = LLM(model="gpt-4.1-mini")
writer = Agent(role="writer", goal="Write slogans.", backstory="You are brief.", llm=llm)
editor = Agent(role="editor", goal="Shorten slogans.", backstory="You are brief.", llm=llm)
draft = Task(description="Write a slogan about {topic}.", expected_output="A slogan.", agent=writer)
edit = Task(description="Make the slogan shorter.", expected_output="A slogan.", agent=editor)
crew = Crew(agents=[writer, editor], tasks=[draft, edit])


def solve(task: dict[str, str]) -> float:
    # A crew holds its inputs while it runs, so each rollout takes a copy.
    return reward(str(crew.copy().kickoff(inputs=task)), task["topic"])
