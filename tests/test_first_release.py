"""What was written against the first release, or stored by it, works unchanged."""

import json
import os
import subprocess
import sys

import psycopg
import pytest
from harness import AGL, ROOT, Stored, write_jsonl

from agl.plugin import open_store

FIRST_RELEASE = "ff155071a64a139e21c7f57c9d0662567cb1e265"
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


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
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


def test_its_run_folder_opens_and_trains_on_with_its_plugins_and_with_todays(
    release, tiny, tmp_path
):
    (tmp_path / "agent.py").write_text(AGENT)
    write_jsonl(tmp_path / "train.jsonl", [{"question": f"Count to {n}."} for n in range(4)])
    write_jsonl(tmp_path / "val.jsonl", [{"question": "Go."}, {"question": "Stop."}])
    train = [*AGL, "train", "agent.py:solve", "--train", "train.jsonl", "--val", "val.jsonl"]
    train += ["--model", tiny, "--run", "run", "--set", "adapters=[]", "--set", "group_size=4"]

    def agl(command, *packages):
        return run(command, release, packages, tmp_path)

    where = "import agl, agl_algorithm_rl as rl; print(agl.__file__, rl.__file__)"
    assert agl([sys.executable, "-c", where], "core", *PLUGINS).count(str(release)) == 2
    agl([*train, "--steps", 1], "core", *PLUGINS)
    then = list(map(json.loads, agl([*AGL, "triplets", "run"], "core").splitlines()))
    now = list(map(json.loads, agl([*AGL, "triplets", "run"]).splitlines()))
    assert len(then) == 2 * (16 + 4)
    assert [{key: row[key] for key in then[0]} for row in now] == then

    agl([*train, "--steps", 2], *PLUGINS)  # its engine and its algorithm, on today's core
    agl([*train, "--steps", 3])
    stored = Stored(tmp_path / "run")
    assert [bool(stored.metrics[step]["trained"]) for step in (1, 2, 3)] == [True] * 3
    versions = {
        t.rollout.step: t.triplets[0].policy_version
        for t in stored.trajectories
        if t.rollout.mode == "train"
    }
    assert versions == {1: 0, 2: 1, 3: 2}


WRITER = """
import asyncio, sys
from agl.plugin import Outcome, Rollout, Span, load_plugin

async def write(url):
    store = load_plugin("store", url.partition(":")[0])(url)
    assert not hasattr(store, "put_image")
    await store.open()
    await store.enqueue([Rollout("r", "run", {"q": 1})])
    (claim,) = await store.claim("run", "runner", 1, 60)
    await store.add_spans(claim.attempt.id, [Span("s", claim.attempt.id, "step", "span", 1, 2)])
    await store.finish(claim.attempt.id, Outcome(0.5))
    await store.close()

for url in sys.argv[1:]:
    asyncio.run(write(url))
"""


async def test_its_stores_open_whole_and_then_keep_images(release, database, tmp_path):
    postgres, mongo = (database(kind)[0].rpartition("/")[0] for kind in ("postgresql", "mongodb"))
    with psycopg.connect(f"{postgres}/postgres", autocommit=True) as db:
        db.execute("CREATE DATABASE first_release")
    urls = [f"sqlite:///{tmp_path}/store.db", f"{postgres}/first_release", f"{mongo}/first_release"]
    packages = ("core", "backends/store-postgres", "backends/store-mongo")
    run([sys.executable, "-c", WRITER, *urls], release, packages)
    for url in urls * 2:  # the second time finds it migrated
        store = await open_store(url)
        (rollout,) = await store.scan("run")
        (span,) = await store.spans(rollout.attempt_id)
        await store.put_image("digest", b"\0pixels")
        found = (rollout.task, rollout.reward, span.name, await store.image("digest"))
        await store.close()
        assert found == ({"q": 1}, 0.5, "step", b"\0pixels")


def test_its_public_names_all_remain(release):
    listing = "import json, agl, agl.plugin as p, agl_renderer as r;"
    listing += "print(json.dumps([m.__all__ for m in (agl, p, r)]))"
    then = json.loads(run([sys.executable, "-c", listing], release, ("core", "backends/renderer")))
    import agl
    import agl.plugin
    import agl_renderer

    for module, names in zip((agl, agl.plugin, agl_renderer), then, strict=True):
        assert names and [name for name in names if not hasattr(module, name)] == []


@pytest.mark.apart
def test_its_plugin_template_conforms(release, tmp_path):
    command = [ROOT / ".envs/pydantic-ai/bin/agl-conformance", "adapter", "pydantic-ai", "--json"]
    assert json.loads(run(command, release, ["examples/plugin-template"], tmp_path))["passed"]
