"""Two one-call agents whose prompts, or whose model, can be tuned. Each must reply in one word."""

import re

from openai import OpenAI

import agl

ROUTE = agl.PromptTemplate(
    "Which team should get this message: billing, shipping or technical?\nMessage: {message}\nTeam:"
)
LOCATE = agl.PromptTemplate("Which city does this message name?\nMessage: {message}\nCity:")
client = OpenAI(api_key="unused")  # with no base URL, it is routed to the rollout that calls


def score(question: str, wanted: str) -> float:
    answer = client.chat.completions.create(
        model="gpt-4.1-mini", messages=[{"role": "user", "content": question}], max_tokens=6
    )
    words = re.findall(r"\w+", (answer.choices[0].message.content or "").lower())

    agl.emit_reward(0.0, "format", feedback=f"The reply had to begin with the word {wanted}.")
    return float(words[:1] == [wanted.lower()])


@agl.rollout
def route(task: dict[str, str], prompt: agl.PromptTemplate = ROUTE) -> float:
    return score(prompt.format(**task), task["team"])


@agl.rollout
def locate(task: dict[str, str], prompt: agl.PromptTemplate = LOCATE) -> float:
    return score(prompt.format(**task), task["city"])
