"""Datasets and configs, as people save them."""

import dataclasses
import datetime
import math
from typing import Any

import numpy
import pandas
import pyarrow.parquet
import pytest
import yaml
from harness import evaluate
from pydantic import Field

from agl import PromptTemplate, UsageError
from agl._contracts.loading import load_function
from agl._contracts.options import Options, parse
from agl._tracing.parameters import prompts_of
from agl._training.config import fold_dotted, parse_assignment, read_config
from agl._training.datasets import load_tasks

TASKS = [{"q": "café, or tea?", "a": "007"}, {"q": "two\nlines", "a": "=1+1"}]
JSONL = '{"q": "café, or tea?", "a": "007"}\n{"q": "two\\nlines", "a": "=1+1"}\n'
CSV = 'q,a\n"café, or tea?",007\n"two\nlines",=1+1\n'
SEMICOLONS = 'q;a\ncafé, or tea?;007\n"two\nlines";=1+1\n'
FILES = {
    "plain.jsonl": JSONL,
    "plain.json": f"[{JSONL.replace(chr(10), ',', 1)}]",
    "lines.json": JSONL,
    "list.jsonl": f"[{JSONL.replace(chr(10), ',', 1)}]",
    "plain.CSV": CSV,
    "title.csv": f"My tasks\n{CSV}",
    "excel title.csv": f'"Tasks, new",\nExported today,\n,\n{CSV},\n',
    "semicolon title.csv": f"My tasks\n\n{SEMICOLONS}",
    "details.csv": f"# Exported: 2026-01-02\nSource,shop\n\n{CSV}",
    "comma in title.csv": f"Tasks, March\n{SEMICOLONS}",
    "bars.csv": f"Tasks\n{SEMICOLONS.replace(';', '|')}",
    "tabs.tsv": f"Tasks\n{SEMICOLONS.replace(';', chr(9))}",
    "pandas.csv": pandas.DataFrame(TASKS).to_csv(),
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
        ("t.jsonl", b'{"a": Infinity}\n', "line 1: 'a' is not representable"),
        pytest.param("t.jsonl", b'{"a":' * 5000, "line 1: nests more than", id="5000 deep"),
        pytest.param("t.jsonl", b'{"a":' * 500 + b"1" + b"}" * 500, "nests more", id="500 deep"),
        ("t.jsonl", b"\n", "holds no tasks"),
        ("t.json", b"{}", "must hold a list"),
        ("t.csv", "q\ncafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("t.csv", b"q\nTea, or not?\nYes, or no?\n", "line 2: several fields under one column"),
        ("t.csv", b"q\nx\na,b\n", "line 3: several fields under one column"),
        ("t.csv", b"city\nParis,France\nRome,Italy\nOslo,Norway\n", "line 2: several fields"),
        ("t.csv", b"home city\nParis;France\nNew York;USA\n", "line 2: several fields"),
        ("t.csv", b"city\n\nParis,France\nRome,Italy\n", "line 3: several fields"),
        ("t.csv", b"tags\nred,green\ndark blue,pink\nteal,tan\n", "line 2: several fields"),
        ("t.csv", b"2 + 2?,4\n3 + 3?,6\n", "line 1: the first line must name the columns"),
        ("t.csv", b"Tasks, new\nquestion,answer\nWhy?,So\n", "line 2: this or line 1 may be"),
        ("t.csv", b"home city\n\nParis\nRome\n", "line 3: this or line 1 may be"),
        ("t.csv", b"q,a\n1\n", "line 2: 1 fields for 2 columns"),
        ("t.csv", b"q,q\n1,2\n", "two columns are named 'q'"),
        ("t.csv", b'q,a\n"open,2\n', "not valid CSV"),
        ("t.parquet", b"text", "not valid Parquet"),
        ("t.xls", b"", "not a .jsonl"),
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


class Mappings(Options):
    free: dict[str, Any] = Field(default={})
    worded: dict[str, str | Any] = Field(default={})
    texts: dict[str, str] = Field(default={})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *{"False": False, "2": 2, "1e-6": 1e-6, ".5": 0.5, "'2'": "2"}.items(),
        *{"[console,wandb]": ["console", "wandb"], '{"edge": 64}': {"edge": 64}}.items(),
        ("off", False),
        *((same, same) for same in ("007", "12:30", "a: b", "{% raw", "2026-13-01", "")),
    ],
)
def test_an_entry_from_the_command_line_is_read_by_its_mappings_type(text, value):
    keys = ("free.a.b", "free.ray.env_vars.A", "worded.a", "texts.a")
    options = parse(Mappings, fold_dotted(dict(parse_assignment(f"{key}={text}") for key in keys)))
    assert repr(options.free) == repr({"a.b": value, "ray.env_vars.A": text})
    assert (options.worded, options.texts) == ({"a": text != "False" and text}, {"a": text})


def test_a_mapping_in_yaml_keeps_its_types():
    options = parse(Mappings, {"free": "{a: {b: 1e-6}}", "worded": "{n: 512, year: '2026'}"})
    assert (options.free, options.worded) == ({"a": {"b": 1e-6}}, {"n": 512, "year": "2026"})


def test_a_config_that_sets_a_key_twice_is_refused(tmp_path):
    (tmp_path / "c.yaml").write_text("steps: 1\nsteps: 2\n")
    with pytest.raises(UsageError, match="line 2 sets 'steps' again"):
        read_config(tmp_path / "c.yaml")


def test_a_csv_with_a_space_after_each_comma_reads_as_the_clean_one(tmp_path):
    (tmp_path / "spaced.csv").write_text('q, a\nx, "y, z"\n')
    assert load_tasks(tmp_path / "spaced.csv") == [{"q": "x", "a": "y, z"}]


@pytest.mark.parametrize("title", ["", "My tasks\n", 'Tasks\n""\n'])
@pytest.mark.parametrize(
    "cells", [["a; b", "c", "d"], ["a|b", "c|d", "e|f"], ["c", "Tea, or not?", "text"]]
)
def test_a_single_column_keeps_its_cells_whole(tmp_path, title, cells):
    (tmp_path / "t.csv").write_text(title + "\n".join(["q", *cells]))
    assert load_tasks(tmp_path / "t.csv") == [{"q": cell} for cell in cells]


@pytest.mark.parametrize(
    ("title", "header", "rows"),
    [
        ("Report\n", "city,country", ["Paris,France", "Rome,Italy"]),
        ("Report\n", "City,People", ["Paris,2.1", "Rome,2.8"]),
        ("Our cities\n\n", "City,Country", ["Paris,France", "Rome,Italy"]),
        ("", "word,opposite", ["hot,cold", "question,answer"]),
        ("", "Price, in euros;Item", ["1,5;Tea", "2,5;Cake"]),
        ("", "Country,2019,2020", ["Peru,1,2"]),
    ],
)
def test_the_header_is_the_line_that_names_the_columns(tmp_path, title, header, rows):
    (tmp_path / "t.csv").write_text(title + "\n".join([header, *rows]))
    names, *cells = (line.split(";" if ";" in line else ",") for line in (header, *rows))
    assert load_tasks(tmp_path / "t.csv") == [dict(zip(names, row, strict=True)) for row in cells]


def test_a_missing_number_is_null_wherever_the_rows_come_from(tmp_path):
    rows = [{"q": "a", "n": 0.5}, {"q": "b", "n": math.nan}]
    table, frame = pyarrow.Table.from_pylist(rows), pandas.DataFrame(rows)
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text('{"q": "a", "n": 0.5}\n{"q": "b", "n": NaN}')
    row_type = dataclasses.make_dataclass("Row", ["q", "n"])
    for source in (
        *tmp_path.iterdir(),
        table,
        frame,
        frame.convert_dtypes(),
        frame.itertuples(index=False),
        [row_type(row["q"], numpy.float32(row["n"])) for row in rows],
    ):
        assert load_tasks(source) == [{"q": "a", "n": 0.5}, {"q": "b", "n": None}]


def test_a_mapping_of_splits_is_refused_with_its_keys():
    with pytest.raises(UsageError, match=r"keys \['train', 'test'\].*one split"):
        load_tasks({"train": TASKS, "test": TASKS})


def test_an_agent_finds_a_column_whose_header_has_capitals(server, tmp_path):
    (tmp_path / "t.csv").write_text("QUESTION,Answer\n2 + 2?,4\n")

    def solve(task):
        assert yaml.safe_dump(task) == "Answer: '4'\nQUESTION: 2 + 2?\n" and task.get("id") is None
        return task["question"] == task["QUESTION"] and "answer" in task and int(task.get("answer"))

    tasks = load_tasks(tmp_path / "t.csv")
    assert evaluate(solve, server, tmp_path, tasks, adapters=[]).result.mean_reward == 4


def test_a_missing_key_is_reported_with_those_that_the_task_has(server, tmp_path):
    stored = evaluate(lambda task: task["question"], server, tmp_path, [{"Query": "?"}], attempts=1)
    assert "KeyError: 'question' (the task's keys are 'Query')" in stored.rollouts[0].error


@pytest.mark.parametrize(
    ("template", "filled"),
    [
        ('As {"a": {"b": 1}}: {q}', 'As {"a": {"b": 1}}: {x}'),
        ('As {"a": {q!r}}, {n:03d}', "As {\"a\": '{x}'}, 007"),
        ("In \\boxed{}, or {city: 1} }: {q}", "In \\boxed{}, or {city: 1} }: {x}"),
        ('As {{"a": 1}}: {q}', 'As {"a": 1}: {x}'),
    ],
)
def test_a_prompt_keeps_the_braces_of_its_examples_and_a_tuner_gets_a_format_string(
    template, filled
):
    prompt = PromptTemplate(template)
    assert prompt.format(q="{x}", n=7) == filled
    assert prompts_of(lambda task, p=prompt: 0)["p"].format(q="{x}", n=7) == filled
    with pytest.raises(KeyError, match="q"):
        prompt.format(n=7)


@pytest.mark.parametrize("package", ["with_init", "without_init"])
def test_an_agent_in_a_package_may_import_relatively(tmp_path, package):
    (inner := tmp_path / package / "bots").mkdir(parents=True)
    for folder in (inner, inner.parent) if package == "with_init" else ():
        (folder / "__init__.py").touch()
    (inner.parent / "prices.py").write_text("FULL = 3")
    (inner / "bot.py").write_text("from ..prices import FULL\ndef solve(task): return FULL")
    assert load_function(f"{inner}/bot.py:solve")({}) == 3
