"""What each release stored opens whole. Its own code writes it."""

import json
import os
import subprocess
import sys

import psycopg
import pytest
from harness import AGL, ROOT, Stored, run_agl, summary, write_jsonl

import agl
from agl.plugin import Earnings
from agl.serving import open_store

RELEASES = ("ff155071a64a139e21c7f57c9d0662567cb1e265", "d5da04c8fbca83454917c924c573addba5b3cf51")
PLUGINS = ("algorithms/rl", "backends/renderer", "backends/engine-torch")
AGENT = """
import agl
from openai import OpenAI

@agl.rollout
def solve(task: dict, llm: agl.LLM) -> float:
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    messages = [{"role": "user", "content": task["question"]}]
    for _ in range(2):
        reply = client.chat.completions.create(model=llm.model, messages=messages, max_tokens=4)
        messages += [reply.choices[0].message, {"role": "user", "content": "Again."}]
    return sum(map(str.isascii, reply.choices[0].message.content)) / 4
"""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, "these tests need the history: git fetch --unshallow"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def run(command, release, packages=(), cwd=None):
    """With these packages as they were released, and the others as they are now."""
    path = os.pathsep.join(str(release / package / "src") for package in packages)
    env = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(list(map(str, command)), env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_its_run_folder_opens_and_trains_on(release, tiny, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    write_jsonl(tmp_path / "train.jsonl", [{"question": f"Count to {n}."} for n in range(4)])
    write_jsonl(tmp_path / "val.jsonl", [{"question": "Go."}, {"question": "Stop."}])
    train = ["train", "agent.py:solve", "--train", "train.jsonl", "--val", "val.jsonl"]
    train += ["--model", tiny, "--run", "run", "--set", "adapters=[]", "--set", "group_size=4"]

    def call(command, *packages):
        return run(command, release, packages, tmp_path)

    where = "import agl, agl_algorithm_rl as rl; print(agl.__file__, rl.__file__)"
    assert call([sys.executable, "-c", where], "core", *PLUGINS).count(str(release)) == 2
    call([*AGL, *train, "--steps", 1], "core", *PLUGINS)
    then = list(map(json.loads, call([*AGL, "triplets", "run"], "core").splitlines()))
    status = json.loads(call([*AGL, "status", "run", "--json"], "core"))
    now = list(map(json.loads, run_agl("triplets", tmp_path / "run").stdout.splitlines()))
    assert len(then) == 2 * (16 + 4)
    assert [{key: row[key] for key in then[0]} for row in now] == then
    read = summary(tmp_path / "run")
    assert read["state"] == "finished"
    for name in ("step", "rollouts", "dropped", "validation", "metrics"):
        assert read[name] == status[name]

    resumed = run_agl(*train, "--steps", 3, cwd=tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    stored = Stored(tmp_path / "run")
    assert [bool(stored.metrics[step]["trained"]) for step in (1, 2, 3)] == [True] * 3
    versions = {
        t.rollout.step: t.triplets[0].policy_version
        for t in stored.trajectories
        if t.rollout.mode == "train"
    }
    assert versions == {1: 0, 2: 1, 3: 2}


EVALUATOR = """
import agl, json

def solve(task):
    return 1 / task["n"]

settings = dict(model="m", endpoint="http://127.0.0.1:1/v1", run="run", attempts=1, adapters=[])
trainer = agl.Trainer(**settings, rewards=[{"use": "agent", "weight": 3}])
first = trainer.evaluate(solve, [{"n": 1}, {"n": 2}, {"n": 3}], baseline="old")
second = trainer.evaluate(solve, [{"n": 4}, {"n": 6}])
print(json.dumps([first.mean_reward, second.mean_reward]))
"""


def test_two_evaluations_in_its_one_folder_each_keep_their_score(release, tmp_path):
    printed = json.loads(run([sys.executable, "-c", EVALUATOR], release, ["core"], tmp_path))
    trainer = agl.Trainer(model="new", engine="scripted", run=tmp_path / "run", adapters=[])
    trainer.evaluate(lambda task: 7, [{}])
    found = summary(tmp_path / "run")["evaluations"]
    assert [each["score"]["mean_reward"] for each in found] == pytest.approx([*printed, 7])
    assert [bool(each["baseline_score"]) for each in found] == [True, False, False]
    assert [each["model"] for each in found] == [None, "m", "new"]


WRITER = """
import asyncio, sys
from agl.plugin import Outcome, Rollout, Span, load_plugin

async def write(url):
    store = load_plugin("store", url.partition(":")[0])(url)
    assert not hasattr(store, "put_earnings")
    await store.open()
    await store.enqueue([Rollout("r", "run", {"q": 1})])
    (claim,) = await store.claim("run", "runner", 1, 60)
    await store.add_spans(claim.attempt.id, [Span("s", claim.attempt.id, "step", "span", 1, 2)])
    await store.finish(claim.attempt.id, Outcome(0.5))
    await store.annotate({"r": {"rewards": {"agent": 0.5}, "reward": 2.0, "human_score": 0.25}})
    await store.close()

for url in sys.argv[1:]:
    asyncio.run(write(url))
"""


async def test_its_stores_open_whole_and_then_take_todays_writes(release, database, tmp_path):
    name = release.name
    postgres, mongo = (database(kind)[0].rpartition("/")[0] for kind in ("postgresql", "mongodb"))
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as db:
        db.execute(f"CREATE DATABASE {name}")
    urls = [f"sqlite:///{tmp_path}/store.db", f"{postgres}/{name}", f"{mongo}/{name}"]
    packages = ("core", "backends/store-postgres", "backends/store-mongo")
    run([sys.executable, "-c", WRITER, *urls], release, packages)
    for url in urls * 2:  # the second time finds it migrated
        store = await open_store(url)
        (rollout,) = await store.scan("run")
        (span,) = await store.spans(rollout.attempt_id)
        await store.put_image("digest", b"\0pixels")
        found = (rollout.task, rollout.reward, span.name, await store.image("digest"))
        assert rollout.earnings == Earnings(0.5, [], {}, {"agent": 0.5}, 2.0, [0.25])
        await store.put_earnings({"r": rollout.earnings})
        await store.close()
        assert found == ({"q": 1}, 0.5, "step", b"\0pixels")
