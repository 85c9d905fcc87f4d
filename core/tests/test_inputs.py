"""Datasets and configs, as people save them."""

import datetime

import pyarrow.parquet
import pytest

from agl import UsageError
from agl._datasets import load_tasks
from agl._options import read_config

TASKS = [{"q": "café, or tea?", "a": "007"}, {"q": "two\nlines", "a": "=1+1"}]
JSONL = '{"q": "café, or tea?", "a": "007"}\n{"q": "two\\nlines", "a": "=1+1"}\n'
CSV = 'q,a\n"café, or tea?",007\n"two\nlines",=1+1\n'
SEMICOLONS = 'q;a\ncafé, or tea?;007\n"two\nlines";=1+1\n'
FILES = {
    "plain.jsonl": JSONL,
    "plain.json": f"[{JSONL.replace(chr(10), ',', 1)}]",
    "plain.CSV": CSV,
    "semicolons.csv": SEMICOLONS,
    "hint.csv": f"sep=;\n{SEMICOLONS}",
    "padded.csv": 'q, a,\n"café, or tea?",007,\n,,\n"two\nlines",=1+1,\n',
}
SAVES = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n{text}\n\n".encode(),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_every_form_reads_as_the_clean_file(tmp_path, name, save):
    (tmp_path / name).write_bytes(SAVES[save](FILES[name]))
    assert load_tasks(tmp_path / name) == TASKS


def test_parquet_rows_become_json(tmp_path):
    rows = [{"q": [1, 2], "day": datetime.date(2026, 1, 2)}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert load_tasks(tmp_path / "t.parquet") == [{"q": [1, 2], "day": "2026-01-02"}]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.jsonl", b'{}\n\n{"a": 1,}\n', r"t.jsonl line 3: not valid JSON \(trailing comma\)"),
        ("t.jsonl", b"{}\n[1]\n", "line 2: a task must be a JSON object"),
        ("t.jsonl", b'{"a": NaN}\n', "line 1: not representable"),
        ("t.jsonl", b"\n", "holds no tasks"),
        ("t.json", b"{}", "must hold a list"),
        ("t.csv", "q\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("t.csv", b"My tasks\nq,a\n1,2\n", "no title above it"),
        ("t.csv", b"My tasks,\nq,a\n1,2\n", "no title above it"),
        ("t.csv", b"My tasks\nq;a\n1;2\n", "no title above it"),
        ("t.csv", b"q,a\n1\n", "line 2: 1 fields for 2 columns"),
        ("t.csv", b"q,q\n1,2\n", "two columns are named 'q'"),
        ("t.csv", b'q,a\n"open,2\n', "not valid CSV"),
        ("t.parquet", b"text", "not valid Parquet"),
        ("t.xlsx", b"", "not a .jsonl"),
    ],
)
def test_a_broken_dataset_is_refused_with_its_place(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UsageError, match=message):
        load_tasks(tmp_path / name)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    ("name", "text"), [("c.yaml", "max-calls: 3\n"), ("c.toml", "max_calls = 3\n")]
)
def test_configs_read_in_every_form(tmp_path, name, text, save):
    (tmp_path / name).write_bytes(SAVES[save](text))
    assert read_config(tmp_path / name) == {"max_calls": 3}


def test_a_config_that_sets_a_key_twice_is_refused(tmp_path):
    (tmp_path / "c.yaml").write_text("steps: 1\nsteps: 2\n")
    with pytest.raises(UsageError, match="line 2 sets 'steps' again"):
        read_config(tmp_path / "c.yaml")


def test_a_csv_with_a_space_after_each_comma_reads_as_the_clean_one(tmp_path):
    (tmp_path / "spaced.csv").write_text('q, a\nx, "y, z"\n')
    assert load_tasks(tmp_path / "spaced.csv") == [{"q": "x", "a": "y, z"}]
