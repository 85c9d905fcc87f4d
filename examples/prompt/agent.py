"""Two one-call agents whose prompts, or whose model, can be tuned."""

import re

from openai import OpenAI

import agl

ROUTE = agl.PromptTemplate(
    "A customer wrote: {message}\nWhat kind of problem is it, billing, shipping or technical?"
)
LOCATE = agl.PromptTemplate("Which city does this message name?\nMessage: {message}\nCity:")
TEAMS = {"billing", "shipping", "technical"}
client = OpenAI(api_key="unused")  # with no base URL, it is routed to the rollout that calls


def words_of_reply(question: str, max_tokens: int) -> list[str]:
    answer = client.chat.completions.create(
        model="gpt-4.1-mini",
        messages=[{"role": "user", "content": question}],
        max_tokens=max_tokens,
    )
    return re.findall(r"\w+", (answer.choices[0].message.content or "").lower())


@agl.rollout
def route(task: dict[str, str], prompt: agl.PromptTemplate = ROUTE) -> float:
    words = words_of_reply(prompt.format(**task), 10)
    agl.emit_reward(0.0, feedback=f"The reply had to name {task['team']}, and no other team.")
    return float(TEAMS.intersection(words) == {task["team"]})


@agl.rollout
def locate(task: dict[str, str], prompt: agl.PromptTemplate = LOCATE) -> float:
    words = words_of_reply(prompt.format(**task), 6)
    agl.emit_reward(0.0, feedback=f"The reply had to begin with {task['city']}.")
    return float(words[:1] == [task["city"].lower()])
