"""Two one-call agents whose prompts, or whose model, can be tuned. Each must reply in one word."""

import re

from openai import OpenAI

import agl

ROUTE = agl.PromptTemplate(
    "A customer wrote: {message}\nWhat kind of problem is it, billing, shipping or technical?"
)
LOCATE = agl.PromptTemplate("Message: {message}\nWhich city does it name?")
TEAMS = {"billing", "shipping", "technical"}
client = OpenAI(api_key="unused")  # with no base URL, it is routed to the rollout that calls


def score(question: str, wanted: str, others: set[str]) -> float:
    """1 for the right word alone, less for each word around it, and 0 for a wrong one."""
    answer = client.chat.completions.create(
        model="gpt-4.1-mini", messages=[{"role": "user", "content": question}], max_tokens=10
    )
    words = re.findall(r"\w+", (answer.choices[0].message.content or "").lower())
    right = wanted.lower() in words and not others & set(words)
    agl.emit_reward(0.0, "advice", feedback=f"The best reply is the one word {wanted}.")
    return right / max(len(words), 1)


@agl.rollout
def route(task: dict[str, str], prompt: agl.PromptTemplate = ROUTE) -> float:
    return score(prompt.format(**task), task["team"], TEAMS - {task["team"]})


@agl.rollout
def locate(task: dict[str, str], prompt: agl.PromptTemplate = LOCATE) -> float:
    return score(prompt.format(**task), task["city"], set())
