"""Each tool's own SDK traces one agent, and every file gives the same conversation."""

import json
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, ModelServer, agl_in_thread, run_agl, vllm_reply

pytestmark = pytest.mark.apart
QUESTION = "Where is parcel 17? I am [EMAIL_1]."
CALL = {"name": "track", "arguments": '{"parcel": 17}'}
CALLS = [{"id": "call_1", "type": "function", "function": CALL}]
SCHEMA = {"type": "object", "properties": {"parcel": {"type": "integer"}}, "required": ["parcel"]}
FUNCTION = {"name": "track", "description": "Find a parcel.", "parameters": SCHEMA}
CHAT = {
    "messages": [
        {"role": "system", "content": "You track parcels."},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "", "tool_calls": CALLS},
        {"role": "tool", "content": "Parcel 17 is in Köln.", "tool_call_id": "call_1"},
        {"role": "assistant", "content": "It is in Köln."},
        {"role": "user", "content": "Danke schön! Is it late?"},
        {"role": "assistant", "content": "No, it is on time."},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}


def tracking(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return vllm_reply(body, "It is in Köln.")
    if "late" in str(last["content"]):
        return vllm_reply(body, "No, it is on time.")
    return vllm_reply(body, "", CALLS)


@pytest.fixture
def record(tmp_path):
    """`agl host` answers, since it speaks each client's API."""

    def run(tool, *more):
        with ModelServer() as server:
            server.script = tracking
            with agl_in_thread("host", "m", "--set", f"endpoint={server.url}") as url:
                program = [ROOT / ".envs/tracers/bin/python", Path(__file__).with_name("record.py")]
                subprocess.run([*program, tool, f"{url}/v1", tmp_path, *more], check=True)
        return sorted([*tmp_path.glob("*.json*"), *tmp_path.glob("*.parquet")])

    return run


@pytest.mark.parametrize(
    ("tool", "count"),
    {
        "opentelemetry SPAN_ONLY": 4,
        "openinference": 6,
        "langfuse": 6,
        "langsmith": 8,
        "mlflow": 3,
        "log": 2,
    }.items(),
)
def test_every_file_of_a_tool_gives_the_same_conversation(tool, count, record, tmp_path):
    files = record(*tool.split())
    assert len(files) == count
    for file in files:
        scores = list(tmp_path.glob(f"{file.stem.removesuffix('-spans')}.scores"))
        done = run_agl("import", file, *scores, "--out", out := tmp_path / "out" / file.name)
        if file.name.startswith("hidden"):
            assert done.returncode == 2 and "unset OPENINFERENCE_HIDE_INPUTS" in done.stderr
            continue
        assert done.returncode == 0, done.stderr
        assert json.loads((out / "chats.jsonl").read_bytes()) == CHAT, file
        task = json.loads((out / "tasks.jsonl").read_bytes())
        wanted = {"id": task["id"], "question": QUESTION, "answer": "No, it is on time."}
        if tool in ("langfuse", "langsmith", "mlflow"):
            wanted |= {"score": 0.75, "feedback": "Quick."}
        assert task == wanted, file


def test_traces_without_content_name_the_switch(record, tmp_path):
    done = run_agl("import", *record("opentelemetry", "NO_CONTENT"), "--out", tmp_path / "out")
    assert done.returncode == 2
    assert "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT=SPAN_ONLY" in done.stderr
