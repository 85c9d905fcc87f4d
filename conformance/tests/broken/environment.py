"""A small environment that is its own kit, with one rule broken in each subclass."""

import json
import os
import subprocess
import urllib.request

import agl
from agl.plugin import EnvironmentArgs

name = "echo"


def solution(task):
    return [task["word"]]


class Sound:
    conformance = __name__

    def __init__(self, name, args):
        EnvironmentArgs.read(args)

    def tasks(self, split):
        return [{"word": f"{split} {n}"} for n in range(3)]

    def agent(self, reward):
        if reward:
            raise agl.UsageError("it has its own")
        return self.play

    def play(self, task, llm):
        body = json.dumps({"messages": [{"role": "user", "content": self.prompt(task)}]}).encode()
        key = {"Authorization": f"Bearer {llm.api_key}"}
        request = urllib.request.Request(f"{llm.base_url}/chat/completions", body, key)
        with urllib.request.urlopen(request) as reply:
            return float(json.load(reply)["choices"][0]["message"]["content"] == task["word"])

    def prompt(self, task):
        return f"Say {task['word']}."


class SameTasks(Sound):
    seen = "gets other tasks"

    def tasks(self, split):
        return [{"word": f"{split} {os.getpid()}"}]


class HeldOut(Sound):
    seen = "2 validation tasks are in training"

    def tasks(self, split):
        return [{"word": str(n + (split == "val")), "index": n} for n in range(3)]


class Rewards(Sound):
    seen = "the solution earns 1, and a wrong reply 1"

    def play(self, task, llm):
        return max(super().play(task, llm), 1.0)


class Isolation(Sound):
    seen = "two rollouts differ"
    turn = 0

    def prompt(self, task):
        self.turn += 1
        return f"Turn {self.turn}"


class CleanUp(Sound):
    seen = "1 processes still run"

    def prompt(self, task):
        self.server = subprocess.Popen(["sleep", "60"])
        return "Hello"


class Refusals(Sound):
    seen = "accepts a reward of no use"

    def agent(self, reward):
        return self.play
