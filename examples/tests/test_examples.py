"""Each example rewards a scripted model that does the task, and not one that does not."""

import base64
import gzip
import io
import json
import runpy

import pytest
from harness import ROOT, run_agl, vllm_reply, write_jsonl
from PIL import Image, ImageColor

import agl

write = runpy.run_path(str(ROOT / "examples/task_files.py"))["write"]


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def using(tool, argument, then):
    def model(body, task):
        if body["messages"][-1]["role"] == "tool":
            return vllm_reply(body, then(body["messages"][-1]["content"]))
        function = {"name": tool, "arguments": json.dumps(argument(task))}
        return vllm_reply(body, "", [{"id": "1", "type": "function", "function": function}])

    return model


def by_heart(body, task):
    cases = [line.removeprefix("assert f(").split(") == ") for line in task["tests"].splitlines()]
    table = ", ".join(f"{argument!r}: {result}" for argument, result in cases)
    return vllm_reply(body, f"def f(numbers): return {{{table}}}[str(numbers)]")


MODELS = {
    "calculator:solve": using(
        "calculate", lambda t: {"expression": f"({t['answer']} - -1) * 2 / 2 - 1"}, str
    ),
    "retrieval:solve": using(
        "search", lambda t: {"query": t["question"] + '" OR ('}, lambda found: found.split("\n")[0]
    ),
    "code:solve": by_heart,
    "prompt:route": lambda body, task: vllm_reply(body, task["team"]),
    "prompt:locate": lambda body, task: vllm_reply(body, task["city"]),
    "roles:solve": lambda body, task: vllm_reply(body, str(task["first"])),
}


@pytest.mark.parametrize("example", MODELS)
def test_an_example_tells_right_from_wrong(example, server, program, tmp_path):
    name, function = example.split(":")
    if name == "code":
        program("bwrap")
    write(name, tmp_path)
    train, (task, *val) = rows(tmp_path / "train.jsonl"), rows(tmp_path / "val.jsonl")
    assert not [each for each in val if each in train]
    server.script = lambda body: (
        MODELS[example](body, task) if body["model"] == "able" else vllm_reply(body, "No idea.")
    )
    adapters = {"calculator": "langgraph", "retrieval": "langgraph", "prompt": "openai"}.get(
        name, "[]"
    )
    done = run_agl(
        *(
            "eval",
            ROOT / f"examples/{name}/agent.py:{function}",
            "--json",
            "--set",
            f"adapters={adapters}",
        ),
        *("--data", write_jsonl(tmp_path / "one.jsonl", [task]), "--endpoint", server.url),
        *("--model", "able", "--baseline", "unable"),
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    wanted = 0.5 if name == "roles" else 1
    assert (result["mean_reward"], result["baseline"]["mean_reward"]) == (wanted, 0)


def test_public_datasets_are_read_in_their_own_layouts(tmp_path):
    for part in ("train", "test"):
        write_jsonl(tmp_path / f"{part}.jsonl", [{"question": "Q", "answer": "So 5.\n#### 1,200"}])
    write("calculator", tmp_path / "out", tmp_path)
    assert rows(tmp_path / "out/val.jsonl") == [{"question": "Q", "answer": 1200}]

    problem = {
        "prompt": "def g():\n    'One.'\n",
        "test": "def check(f): assert f()",
        "entry_point": "g",
    }
    (tmp_path / "HumanEval.jsonl.gz").write_bytes(
        gzip.compress(f"{json.dumps(problem)}\n".encode() * 4)
    )
    write("code", tmp_path / "out", tmp_path)
    assert [t["tests"][-8:] for t in rows(tmp_path / "out/train.jsonl")] == ["check(g)"] * 3


def test_the_charts_example_rewards_a_model_that_reads_the_chart(server, tmp_path):
    runpy.run_path(str(ROOT / "examples/charts/draw.py"))["write"](tmp_path, 1, 2, 0)
    train, val = rows(tmp_path / "train.jsonl"), rows(tmp_path / "val.jsonl")
    assert not {task["chart"] for task in train} & {task["chart"] for task in val}

    def reader(body):
        image, question = body["messages"][0]["content"]
        chart = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1])))
        areas = {color: pixels for pixels, color in chart.getcolors()}
        pick = max if "tallest" in question["text"] else min
        return vllm_reply(body, pick(colors, key=lambda n: areas[ImageColor.getrgb(n)]).title())

    server.script, colors = reader, ("red", "green", "blue", "yellow", "purple")
    trainer = agl.Trainer(model="m", endpoint=server.url, image_columns=["chart"], adapters=[])
    solve = runpy.run_path(str(ROOT / "examples/charts/agent.py"))["solve"]
    assert trainer.evaluate(solve, tmp_path / "val.jsonl").mean_reward == 1
    assert trainer.evaluate(solve, tmp_path / "shuffled.jsonl").mean_reward < 1
