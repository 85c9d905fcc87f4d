import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from harness import Stored, evaluate, run_agl, vllm_reply
from sql_agent import extract_query, solve
from sql_database import QueryError, execute, same_result
from sql_tasks import generate, read_spider

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture
def tasks(tmp_path):
    return generate(tmp_path)


def test_held_out_questions_and_queries_are_unseen(tasks):
    train, val = tasks
    assert len(val) == 100 < len(train)
    for key in ("question", "query"):
        assert not {task[key] for task in train} & {task[key] for task in val}


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("DROP TABLE stores", "not authorized"),
        ("DELETE FROM stores", "not authorized"),
        ("ATTACH '{folder}/new.db' AS other", "not authorized"),
        ("VACUUM INTO '{folder}/new.db'", "authoriz"),
        ("SELECT 1; DROP TABLE stores", "one statement"),
        (f"{ENDLESS} SELECT count(*) FROM n", "too long"),
        (f"{ENDLESS} SELECT i FROM n", "too large"),
        (f"{ENDLESS} SELECT zeroblob(90000) FROM n", "too large"),
        ("SELECT zeroblob(900000000)", "too big"),
    ],
)
def test_queries_are_read_only_and_bounded(tasks, tmp_path, query, message, monkeypatch):
    monkeypatch.setattr("sql_database.MAX_SECONDS", 0.3)
    database = Path(tasks[0][0]["database"])
    before = database.read_bytes()
    with pytest.raises(QueryError, match=message):
        execute(str(database), query.format(folder=tmp_path))
    assert (database.read_bytes(), list(tmp_path.iterdir())) == (before, [database])


def test_results_match_by_execution():
    gold = [(1, "a"), (2, "b")]
    assert same_result([("b", 2), ("a", 1)], gold, "SELECT")
    assert not same_result([(2, "b"), (1, "a")], gold, "SELECT x ORDER BY y")
    for wrong in (
        [(1, "b"), (2, "a")],
        [(1, "a")],
        [*gold, gold[0]],
        [(1, "a", 0), (2, "b", 0)],
        [],
    ):
        assert not same_result(wrong, gold, "SELECT")


def test_the_query_is_found_among_words():
    assert extract_query("To select it:\n```sql\nSELECT a\nFROM t;\n```") == "SELECT a\nFROM t"
    assert extract_query("select ';' from t\n\nDone.") == "select ';' from t"
    assert extract_query("No idea.") is None


def test_the_agent_rewrites_a_failed_query_within_its_turns(tasks, server, tmp_path):
    fixed, hopeless = tasks[0][:2]

    def script(body):
        *_, question, _, complaint = (message["content"] for message in body["messages"])
        mends = fixed["question"] in question and "no such table" in complaint
        return vllm_reply(body, fixed["query"] if mends else "SELECT * FROM nowhere")

    server.script = script
    stored = evaluate(solve, server, tmp_path, [fixed, hopeless])
    expected = [("write", 1), ("rewrite", 1), ("write", 0), ("rewrite", 0)]
    assert [(triplet.agent, triplet.reward) for triplet in stored.triplets] == expected


def test_spiders_layout_warm_starts_and_trains(tasks, tiny, tmp_path, monkeypatch):
    spider, example = tmp_path / "spider", Path(__file__).parents[1]
    (spider / "database/shop").mkdir(parents=True)
    shutil.copy(tasks[0][0]["database"], spider / "database/shop")
    rows = [{"db_id": "shop", "question": t["question"], "query": t["query"]} for t in tasks[0][:6]]
    (spider / "train_spider.json").write_text(json.dumps(rows[:4]))
    with pytest.raises(ValueError, match=r"dev\.json: not in Spider's layout"):
        read_spider(spider)
    (spider / "dev.json").write_text(json.dumps(rows[4:]))

    def run(script, *arguments):
        """The script ends by replacing its process with `python -m agl`, which runs here."""
        commands = []
        monkeypatch.setattr("os.execv", lambda _, command: commands.append(command))
        monkeypatch.setattr(sys, "argv", [script, "--data", "spider", "--steps", "1", *arguments])
        runpy.run_path(str(example / script), run_name="__main__")
        ((*program, subcommand),) = (command[:4] for command in commands)
        assert program == [sys.executable, "-m", "agl"]
        done = run_agl(subcommand, *commands[0][4:])
        assert done.returncode == 0, done.stderr
        return done.stdout

    monkeypatch.chdir(tmp_path)
    run("warm_start.py", "--model", tiny, "--out", "warm", "--set", "max_tokens=4")
    result = json.loads(run("train.py", "--model", "warm", "--set", "max_tokens=4", "--json"))
    assert (result["step"], result["after"]["succeeded"]) == (1, 2)
    assert Stored(tmp_path / "warm").metrics[1]["reference_success"] == 1
