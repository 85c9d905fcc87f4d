"""`--env verifiers`, on the library itself, in its own Python environment."""

import json
import os
import subprocess

import pytest
from harness import Stored, python_of, text_of, vllm_reply

from agl_conformance._servers import offline

pytestmark = pytest.mark.apart
SAMPLE = "verifiers:agl-verifiers-sample"

TOOLS = '''
import verifiers.v1 as vf

__all__ = ["Secrets"]

class Vault(vf.Toolset[vf.ToolsetConfig]):
    @vf.tool
    def look(self) -> str:
        """Returns the word."""
        return "plum"

class Secret(vf.Task):
    @classmethod
    def toolsets(cls, config):
        return [Vault(vf.ToolsetConfig())]

    @vf.reward(weight=0.5)
    async def found(self, trace) -> float:
        return float("plum" in trace.last_reply)

class Secrets(vf.Taskset[Secret]):
    INFINITE = True

    def load(self):
        while True:
            yield Secret(vf.TaskData(prompt="What is the word?"), self.config.task)

if __name__ == "__main__":
    Vault.run()
'''


def agl(*arguments, cwd):
    """Fails if anything tries to leave this machine."""
    command = [python_of("verifiers"), "-m", "agl", *arguments]
    with offline() as refused:
        env = os.environ | {"HOME": str(cwd), "PYTHONPATH": str(cwd), "PRIME_API_KEY": "not-a-key"}
        done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)
    assert refused == []
    return done


def evaluate(env, server, cwd, *settings):
    flags = [flag for each in settings for flag in ("--set", each)]
    flags += ["--model", "m", "--endpoint", server.url, "--run", "run", "--json"]
    done = agl("eval", "--env", env, *flags, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), Stored(cwd / "run")


def test_an_endless_taskset_with_a_tool_server(server, tmp_path):
    def script(body):
        if (last := body["messages"][-1])["role"] == "tool":
            return vllm_reply(body, last["content"])
        (tool,) = body["tools"]  # and no shell
        function = {"name": tool["function"]["name"], "arguments": "{}"}
        return vllm_reply(body, "", [{"id": "c", "type": "function", "function": function}])

    server.script = script
    (tmp_path / "vault.py").write_text(TOOLS)
    result, stored = evaluate("verifiers:vault", server, tmp_path, "env_args.val_size=3")
    assert (result["tasks"], result["mean_reward"]) == (1, 0.5)  # its copies count once
    assert [each.agent for each in stored.triplets] == ["agent", "agent"]


def test_an_agent_that_is_not_trainable_leaves_nothing_to_train_on(server, tmp_path):
    def script(body):
        if "role-playing a USER" not in body["messages"][0]["content"]:
            return vllm_reply(body, "No idea.")
        return vllm_reply(body, "A sum, please." if len(body["messages"]) == 2 else "###DONE###")

    server.script = script
    _, stored = evaluate(SAMPLE, server, tmp_path, "env_args.id=user-sim", "env_args.val_size=1")
    assert [(each.agent, text_of(each)) for each in stored.triplets] == [("assistant", "No idea.")]
    assert len(server.bodies) == 3


def test_what_would_leave_the_machine_or_give_the_model_its_shell_is_refused(tmp_path):
    cases = {
        "which is hosted": {"agent.runtime.type": "prime"},
        "commands on this machine": {"agent.harness.id": "bash"},
        "to Prime's servers": {"taskset.task.judges": [{"id": "reference"}]},
        "env_args.agent.max_turn": {"agent.max_turn": 1},
    }
    code = f"""
from agl_environment_verifiers._environment import Verifiers, agl
cases = [("agl-verifiers-sample", args) for args in {list(cases.values())}]
for name, args in [*cases, ("absent", {{}})]:
    try:
        Verifiers(name, args)
        print("accepted")
    except agl.UsageError as error:
        print(error)
"""
    printed = subprocess.check_output([python_of("verifiers"), "-c", code], text=True)
    for message, line in zip([*cases, "already be installed"], printed.splitlines(), strict=True):
        assert message in line


def test_mcp_works_on_the_release_that_verifiers_pins(tmp_path):
    program = python_of("verifiers").removesuffix("python") + "agl-conformance"
    subprocess.run([program, "environment", "mcp", "--rule", "rewards"], cwd=tmp_path, check=True)
