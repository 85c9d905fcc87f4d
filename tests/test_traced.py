"""Frameworks that have no adapter, named by their own traces; and Google's SDK."""

import json
import subprocess

import pytest
from frameworks_table import PAGE, REPORTS, row_start
from harness import ROOT, Stored, evaluate, picture, run_agl, vllm_reply, write_jsonl
from test_docs import blocks, commands

import agl
from agl.plugin import lessons

pytestmark = pytest.mark.apart
BIN, KITS = ROOT / ".envs/traced/bin", ROOT / "tests/traced"


@pytest.mark.parametrize("name", ["pydantic_ai", "smolagents", "adk"])
def test_a_framework_conforms_by_its_traces_alone(name):
    REPORTS.mkdir(parents=True, exist_ok=True)
    report = REPORTS / f"adapter-opentelemetry-{name}.json"
    flags = ["--kit", f"{name}_kit", "--report", report]
    subprocess.run(
        [BIN / "agl-conformance", "adapter", "opentelemetry", *flags], cwd=KITS, check=True
    )
    (kit,) = json.loads(report.read_text())["kits"]
    assert row_start("opentelemetry", kit) in PAGE.read_text(), (
        "run python docs/frameworks_table.py"
    )


def test_the_page_on_traces_works_as_written(server, tmp_path):
    (source,), (_, _, agent, *shown) = blocks(PAGE, "py"), commands(PAGE.read_text())[0]
    (tmp_path / agent.partition(":")[0]).write_text(source)
    write_jsonl(tmp_path / "tasks.jsonl", [{"question": "2 + 2?", "answer": "4"}])
    server.script = lambda body: vllm_reply(body, "4")
    flags = ["--data", "tasks.jsonl", "--model", "m", "--endpoint", server.url, "--run", "run"]
    done = run_agl("eval", agent, *flags, "--set", f"python={BIN}/python", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert [call.agent for call in Stored(tmp_path / "run").triplets] == ["writer", "critic"]
    assert shown[shown.index("--agent-match") + 1] == "writer"


def test_googles_sdk_needs_no_change(server, tmp_path, monkeypatch):
    for name in ("GOOGLE_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    function = {"name": "weather", "arguments": '{"city": "Köln"}'}
    calls = [{"id": "c0", "type": "function", "function": function}]

    def script(body):
        if body["messages"][-1]["content"] == "Where?":
            return vllm_reply(body, "Looking.", calls)
        return vllm_reply(
            body, "Cold." if "tools" in body else '{"city_name": "Oslo", "note": null}'
        )

    server.script, printed = script, []
    stored = evaluate(
        None,
        server,
        tmp_path,
        [{"png": picture().partition(",")[2]}],
        command=f"{BIN}/python {KITS}/gemini_program.py",
        reward=lambda task, output: len(printed.extend(json.loads(output)) or printed),
        attempts=1,
    )
    assert printed[:3] == ["Cold.", "Looking.Cold.", "Oslo"], stored.rollouts[0].error
    assert "googleSearch" in printed[3] and len(stored.triplets) == len(server.bodies) == 6
    _, whole, _, streamed, later, shown = server.bodies
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c0", "content": '{"result": "cold in Köln"}'},
    ]
    assert whole["messages"] == streamed["messages"] == later["messages"][:4] == history
    assert later["messages"][4] == {"role": "assistant", "content": "Cold."}
    schema = whole["tools"][0]["function"]["parameters"]
    assert (whole["max_tokens"], schema["properties"]["city"]["type"]) == (50, "string")
    assert shown["messages"][0]["content"][0]["image_url"]["url"] == picture()
    wanted = shown["response_format"]["json_schema"]["schema"]["properties"]
    assert wanted["city_name"]["type"] == "string" and {"type": "null"} in wanted["note"]["anyOf"]


def test_an_unchanged_smolagents_agent_is_tuned_by_lessons(server, tmp_path):
    def script(body):
        if body["model"] == "critic":
            return vllm_reply(body, "Reply with {{ the city }} alone.")
        answer = "Oslo" if "{{ the city }}" in str(body["messages"][0]) else "Oslo or Lima"
        function = {"name": "final_answer", "arguments": json.dumps({"answer": answer})}
        return vllm_reply(body, "", [{"id": "c", "type": "function", "function": function}])

    server.script = script
    tasks = [{"question": f"Where is {n}?", "answer": "Oslo"} for n in range(5)]
    settings = {"algorithm": "apo", "critic": "critic", "steps": 1, "python": f"{BIN}/python"}
    trainer = agl.Trainer(model="m", endpoint=server.url, run=tmp_path / "run", **settings)
    result = trainer.fit(f"{ROOT}/benchmarks/judged_agents.py:smolagent", tasks[:3], tasks[3:])
    assert (result.before.mean_reward, result.after.mean_reward) == (0, 1)
    first, last = (server.bodies[n]["messages"][0] for n in (0, -1))
    assert lessons.text_of(last) == f"{lessons.text_of(first)}\n\n{result.lessons['']}"
