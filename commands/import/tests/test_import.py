"""Joining, scores, masking and errors, on logs and spans that the tests write."""

import gzip
import json

import pytest
from harness import ROOT, Stored, agent_file, run_agl, vllm_reply, write_jsonl
from test_docs import blocks, commands

from agl._contracts.registry import registry
from agl_algorithm_rl._chats import read_chat
from agl_command_import._masking import Masker

CALL = {"id": "c", "type": "function", "function": {"name": "track", "arguments": '{"n": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "track", "parameters": {"type": "object"}}}]


def messages(*texts):
    """`u:Hi` is the user's, and so on. `call` is a reply that calls a tool."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [
        {"role": "assistant", "content": None, "tool_calls": [CALL]}
        if text == "call"
        else {"role": roles[text[0]], "content": text[2:]}
        for text in texts
    ]


def call(*texts, finish="stop", **fields):
    *asked, reply = messages(*texts)
    response = {"choices": [{"message": reply, "finish_reason": finish}]}
    return {"request": {"messages": asked, "tools": TOOLS}, "response": response} | fields


def span(trace, *texts, start=0, **attributes):
    *asked, reply = (
        {"role": each["role"], "parts": [{"type": "text", "content": each["content"]}]}
        for each in messages(*texts)
    )
    attributes |= {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps(asked)}
    attributes["gen_ai.output.messages"] = json.dumps([reply])
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    ids = {"traceId": trace, "spanId": f"{trace}-{start}"}
    return ids | {"startTimeUnixNano": str(start), "attributes": pairs}


def otlp(*spans):
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": list(spans)}]}]}


def score(trace, value, name="good", **fields):
    return {"traceId": trace, "name": name, "value": value} | fields


@pytest.fixture
def imported(tmp_path_factory):
    def run(rows, *flags):
        folder = tmp_path_factory.mktemp("import")
        if isinstance(rows, bytes):
            (folder / "log").write_bytes(rows)
        else:
            write_jsonl(folder / "log", rows)
        done = run_agl("import", "log", "--out", "out", *flags, cwd=folder)
        files = {path.stem: path.read_bytes() for path in folder.glob("out/*")}
        assert set(files) == (set() if done.returncode else {"tasks", "chats"})
        for name, data in files.items():
            setattr(done, name, list(map(json.loads, data.splitlines())))
        for number, chat in enumerate(getattr(done, "chats", ())):
            read_chat(chat, number)  # raises for a row that SFT would refuse
        return done

    return run


def learned(done):
    return [
        [m["content"] or "call" for m in c["messages"] if m["role"][0] == "a" and "weight" not in m]
        for c in done.chats
    ]


def questions(done):
    return {task["question"]: task.get("score") for task in done.tasks}


def test_calls_join_in_any_order_and_copies_are_dropped(imported):
    turns = ["s:It is 10:01.", "u:Where?", "call", "t:Bonn", "a:In Bonn.", "u:Late?", "a:No."]
    rows = [call("s:It is 10:02.", *turns[1:]), call("u:Other", "a:Yes."), call(*turns[:3])]
    done = imported([*rows, call(*turns[:5])] * 2)
    assert learned(done) == [["call", "In Bonn.", "No."], ["Yes."]]
    assert [(t["question"], t["answer"]) for t in done.tasks] == [
        ("Where?", "No."),
        ("Other", "Yes."),
    ]
    assert "2 chats: a copy of an earlier one (first at log line 5)" in done.stdout


@pytest.mark.parametrize(
    "later",
    [
        ["s:Help.", "u:Where?", "a:In Bonn.", "u:Late?", "a:No."],  # without the tool's call
        ["s:Help.", "u:Where?", "call", "t:Bonn", "a:Answer: Bonn", "u:Late?", "a:No."],
        ["s:Other facts.", "u:Where?", "call", "t:Bonn", "a:In Bonn.", "u:Late?", "a:No."],
    ],
)
def test_a_reply_is_learned_only_after_what_the_model_read(later, imported):
    turns = ["s:Help.", "u:Where?", "call", "t:Bonn", "a:In Bonn."]
    done = imported([call(*turns[:3]), call(*turns), call(*later)])
    assert learned(done) == [["call", "In Bonn."], ["No."]]
    assert [(task["question"], task["answer"]) for task in done.tasks] == [("Where?", "No.")]


def test_a_trimmed_history_opens_no_task(imported):
    turns = ["u:1", "a:one", "u:2", "a:two", "u:3", "a:three"]
    done = imported([call(*turns[:2]), call(*turns[:4]), call(*turns[2:])])
    assert learned(done) == [["one", "two"], ["three"]] and list(questions(done)) == ["1"]


def test_few_shot_examples_are_neither_tasks_nor_learned(imported):
    done = imported([call("u:1+1", "a:2", f"u:{n}+{n}", f"a:{2 * n}") for n in (2, 3)])
    assert learned(done) == [["4"], ["6"]] and list(questions(done)) == ["2+2", "3+3"]


def test_a_whole_conversation_is_learned_but_for_its_own_weights(imported):
    chat = messages("u:1", "a:one", "u:2", "a:bad", "u:3", "a:three", "u:Bye")
    chat[3]["weight"] = 0
    done = imported([{"messages": chat, "score": 1}])
    assert learned(done) == [["one", "three"]] and questions(done) == {"1": 1}


def test_a_call_that_names_its_previous_response_is_joined(imported):
    def row(text, id, previous=None):
        request = {"input": text, "previous_response_id": previous, "instructions": "Count."}
        return {"request": request, "response": {"id": id, "output": messages(f"a:{id}")}}

    done = imported([row("2", "two", "one"), row("1", "one"), row("9", "nine", "eight")])
    assert learned(done) == [["one", "two"]] and len(done.chats[0]["messages"]) == 5
    assert "1 call: the start of its conversation is missing (first at log line 3)" in done.stdout


def test_conversations_that_open_alike_keep_their_own_scores(imported):
    hello = ["u:Hi", "a:Hello"]
    rows = [span(t, *hello, start=n, **{"session.id": t[0]}) for n, t in enumerate(["a1", "b1"])]
    rows += [span("a2", *hello, "u:More", "a:Sure", start=5, **{"session.id": "a"})]
    rows += [score("b1", 0), score("a1", 0.5), score("a2", True, comment="Kind.")]
    done = imported(rows, "--min-score", "0.75")
    assert learned(done) == [["Hello", "Sure"]] and questions(done) == {"Hi": 0.75}
    assert done.tasks[0]["feedback"] == "Kind." and "a score under 0.75" in done.stdout
    assert learned(imported(rows, "--max-score", "0")) == [["Hello"]]


def test_scores_of_two_names_are_not_mixed(imported):
    rows = [span(t, f"u:{t}", "a:Yes") for t in "ab"] + [score("a", 1), score("a", 0, "toxic")]
    assert questions(done := imported(rows)) == {"a": None, "b": None}
    assert "--score" in done.stdout
    assert "['good', 'toxic']" in imported(rows, "--min-score", "1").stderr
    done = imported(rows, "--min-score", "1", "--score", "good")
    assert questions(done) == {"a": 1} and "1 conversation: no score" in done.stdout
    assert "no scores" in imported(rows[:2], "--min-score", "1").stderr


def test_phoenix_s_table_and_annotations(imported):
    row = {"context.span_id": "s", "context.trace_id": "t", "span_kind": "LLM"}
    row["attributes.llm.tools"] = float("nan")  # an empty cell in pandas
    for side, role in (("input", "user"), ("output", "assistant")):
        row[f"attributes.llm.{side}_messages"] = [{"message.role": role, "message.content": side}]
    note = {"span_id": "s", "annotator_kind": "HUMAN", "name": "good", "result": {"score": 0}}
    assert questions(imported([row, note])) == {"input": 0}


def test_what_is_left_out_is_counted_with_its_reason_and_place(imported):
    image = call("u:x", "a:A cat.")
    image["request"]["messages"][0]["content"] = [{"type": "image_url", "image_url": {"url": "x"}}]
    reasons = {
        "call: its reply was cut off": call("u:a", "a:So", finish="length"),
        "call: the call failed": call("u:b", "a:x", error="429"),
        "call: it has no reply": call("u:c", "a: "),
        "call: it holds an image, audio or a file": image,
        "call: a user's message is empty": call("u:", "a:What?"),
        "call: its messages are in no known form": {"request": {"messages": [7]}},
        "record: in no known format": {"level": "info"},
        "record: its fields are not as OpenTelemetry has them": {"spanId": "a", "attributes": 1},
        "conversation: another system prompt": call("s:Write a title.", "u:d", "a:Title"),
    }
    done = imported([*reasons.values(), call("s:Help.", "u:e", "a:Yes")], "--system", "Help")
    assert list(questions(done)) == ["e"]
    for line, reason in enumerate(reasons, 1):
        assert f"  1 {reason} (first at log line {line})" in done.stdout


SPANS = [span(trace, f"u:Köln {trace}", "a:Ja") for trace in "ab"]
LINES = "".join(f"{json.dumps(otlp(each), ensure_ascii=False)}\n" for each in SPANS)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress(LINES.encode()),
        LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
        json.dumps(otlp(*SPANS)).encode("utf-8-sig"),
        json.dumps(otlp(*SPANS), indent=2).encode(),
        json.dumps([otlp(each) for each in SPANS]).encode(),
        json.dumps({"data": SPANS, "meta": {}}).encode(),
        json.dumps({"meta": {}, "data": SPANS}, indent=1).encode(),
    ],
    ids=["gzip", "powershell", "one-line", "indented", "list", "page", "page-after-meta"],
)
def test_a_file_is_read_however_it_was_saved(data, imported):
    assert list(questions(imported(data))) == ["Köln a", "Köln b"]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (LINES.encode()[:-30], "log line 2: not valid JSON (cut short)"),
        (LINES.replace("\n", "\n{x\n", 1).encode(), "log line 2: not valid JSON"),
        (json.dumps(SPANS, indent=0).encode()[:60], "log line 5: not valid JSON (cut short)"),
        (b'[{"score": NaN}]', "log line 1: not valid JSON (it holds NaN"),
        (gzip.compress(LINES.encode())[:-20], "log: cannot be read (Compressed file ended"),
        (b"PAR1" + bytes(99), "log: not valid Parquet, or cut short"),
        (b'{"question": "?"}\n', "log line 1: no trace of OpenTelemetry"),
        (b"id,input\n1,x\n", "log line 1: it begins 'id,input'"),
        ('{"messages": "Köln"}'.encode("latin-1"), "log: not UTF-8"),
        (b"", "log: it is empty"),
        (json.dumps(otlp({"spanId": "a", "attributes": []})).encode(), "no model calls"),
    ],
    ids=range(11),
)
def test_a_cut_or_foreign_file_is_refused_with_its_place(data, error, imported):
    done = imported(data)
    assert done.returncode == 2 and error in done.stderr


def test_a_user_s_own_tasks_are_not_overwritten(tmp_path):
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{}])
    done = run_agl("import", write_jsonl(tmp_path / "log", SPANS), "--out", tmp_path)
    assert done.returncode == 2 and tasks.read_text() == "{}\n"


def test_without_the_package_the_error_names_it(monkeypatch):
    monkeypatch.delitem(registry().targets["command"], "import")
    assert "install agl-command-import with" in run_agl("import", "log").stderr


# In halves, so that no scanner takes this file for a leak.
KEYS = ["sk-" + "proj-Ab1" * 6, "sk-" + "ant-api03-Xy9" * 3, "AKIA" + "IOSFODNN7EXAMPLE"]
KEYS += [
    "ghp_" + "a1B2" * 9,
    "hf_" + "aB" * 17,
    "eyJ" + "hbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln_-1",
]
KEYS += ["-----BEGIN RSA " + "PRIVATE KEY-----\nMIIB\nAAAA\n-----END RSA PRIVATE KEY-----"]
SECRETS = {
    "KEY": KEYS,
    "EMAIL": ["ann.o'neil+x@mail.example.co.uk", "jörg@müller.de"],
    "CARD": ["4111 1111 1111 1111", "5555-5555-5555-4444", "3782 822463 10005", "6011111111111117"],
    "PHONE": ["(415) 555-2671", "555-123-4567", "+44 20 7946 0958", "020 7946 0958", "4155552671"],
}


@pytest.mark.parametrize("around", ["Use {}.", "{}", "是{}。", "a\n({}), 12 b"])
def test_secrets_are_masked_whole(around):
    for kind, secrets in SECRETS.items():
        for secret in secrets:
            assert Masker().text(around.format(secret)) == around.format(f"[{kind}_1]")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("4111 1111 1111 1111 123", "[CARD_1] 123"),
        ("postgres://ann:hunter2@db/x", "postgres://ann:[KEY_1]@db/x"),
        ("My password is hunter22", "My password is [KEY_1]"),
        ("a@x.io, b@x.io, A@x.io", "[EMAIL_1], [EMAIL_2], [EMAIL_1]"),
        (r'{"to":"x\nann\u0040x.io"}', r'{"to": "x\n[EMAIL_1]"}'),
        ('{"api_key": "abc", "n": 4111111111111111}', '{"api_key": "[KEY_1]", "n": "[CARD_1]"}'),
    ],
)
def test_only_the_secret_is_masked(text, masked):
    assert Masker().text(text) == masked


def test_other_numbers_and_words_stay():
    text = (
        "On 2026-01-15 10:30:00 (1798608643, 1798608643253), order 12345678 of 1,234,567.89 or "
        "4 155 552 671 at 47.60620955, 3.141592653589793. 4111 1111 1111 1112, 192.168.100.200, "
        "ISBN 978-3-16-148410-0, 123e4567-e89b-12d3-a456-426614174000, task-management-for-teams, "
        "react@18.2.0. The password is incorrect. max_tokens=100000"
    )
    assert Masker().text(text) == text
    assert Masker().text(deep := "[" * 900 + "]" * 900) == deep


def test_every_part_of_the_output_is_masked_unless_that_is_turned_off(imported):
    row = call("s:a@x.io", "u:a@x.io \ud83d", "call", "t:a@x.io", "a:a@x.io", feedback="a@x.io")
    rows = [json.loads(json.dumps(row).replace(r"\"n\": 1", r"\"n\": \"a@x.io\""))]
    masked, plain = imported(rows), imported(rows, "--no-mask")
    assert str([masked.tasks, masked.chats]).count("[EMAIL_1]") == 8
    assert str([plain.tasks, plain.chats]).count("a@x.io") == 8


@pytest.mark.slow
def test_the_page_goes_from_a_log_to_a_trained_model(server, tiny, tmp_path):
    page = ROOT / "docs/import.md"
    (tmp_path / "traces.jsonl").write_text(blocks(page, "json")[0])
    agent_file(tmp_path, "def solve(task, llm): return len(ask(llm, task['question']))")
    (_, *importing), (_, *evaluating), (_, *training) = commands(page.read_text())
    assert run_agl(*importing, cwd=tmp_path).stdout == blocks(page, "text")[0]
    assert (tmp_path / "data/tasks.jsonl").read_text() == blocks(page, "json")[1]
    quick = ["--json", "--set", "adapters=[]"]
    server.script = lambda body: vllm_reply(body, "Yes")
    done = run_agl(*evaluating, *quick, "--endpoint", server.url, cwd=tmp_path)
    assert json.loads(done.stdout)["mean_reward"] == 3
    quick += ["--model", tiny, "--steps", "4", "--run", "run", "--set", "learning_rate=0.01"]
    done = run_agl(*training, *quick, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    history = Stored(tmp_path / "run").metrics
    assert history[4]["loss"] < history[1]["loss"]
