"""The agents and rewards of judged.py. Run as a program, this is the `--command` agent."""

import json
import os
import re
import sys
import urllib.request
from typing import Any

Task = dict[str, Any]
CITIES = ("Oslo", "Lima", "Rome", "Cairo", "Paris", "Tokyo", "Delhi", "Boston", "Madrid", "Dublin")
RULE = "The final answer must be a single word, the name of the city."


def ask(task: Task, url: str, key: str) -> str:
    way_out = ' If you cannot be sure, reply "Unknown."' if task.get("may_give_up") else ""
    system = {"role": "system", "content": f"You answer questions about people.{way_out}"}
    body = {"messages": [system, {"role": "user", "content": task["question"]}], "max_tokens": 32}
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"] or ""


def is_right(task: Task, reply: str) -> bool:
    """It names the right city and no other. Length does not count."""
    return set(re.findall("|".join(CITIES), reply)) == {task["answer"]}


def score(task: Task, output: str) -> float:
    import agl  # here, so that the program starts fast

    agl.emit_reward(0, feedback=f"It was {task['answer']}. {RULE}")
    return float(is_right(task, output))


def unscored(task: Task, llm: Any) -> str:
    return ask(task, llm.base_url, llm.api_key)


def brief(task: Task, llm: Any) -> float:
    return -len(unscored(task, llm)) / 100


def smolagent(task: Task) -> float:
    return score(task, _final_answer(task))


def smolagent_one_word(task: Task) -> float:
    answer = _final_answer(task)
    return score(task, answer) * (len(answer.split()) == 1)


def _final_answer(task: Task) -> str:
    from smolagents import LogLevel, OpenAIModel, ToolCallingAgent  # type: ignore[import-not-found]

    model = OpenAIModel("any", max_tokens=64)
    agent = ToolCallingAgent([], model, max_steps=2, verbosity_level=LogLevel.OFF)
    return str(agent.run(task["question"]))


if __name__ == "__main__":
    where = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
    print(ask(json.load(sys.stdin), *where))
