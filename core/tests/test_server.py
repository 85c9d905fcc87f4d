"""`agl serve`: who may use it, what it refuses, and what it reports."""

import asyncio
import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import types
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import services
from aiohttp import web
from harness import ModelServer, Stored, ask, run_agl, wait_until
from prometheus_client.parser import text_string_to_metric_families

import agl
from agl._contracts.earnings import Earnings
from agl._storage.opening import make_store, with_password, without_password
from agl.plugin import Outcome, Rollout
from agl.serving import HTTPService
from agl_server._alerts import webhook_body
from agl_server._outbox import Destination, Outbox
from agl_server._routes import Routes

TOKEN = "t0k/en+@secret"


def request(server, path, key=None, body=None, headers=()):
    headers = {"Content-Type": "application/json", **dict(headers)}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(urllib.request.Request(server.url + path, data, headers)) as r:
            return r.status, r.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def on_store(server, work):
    async def main():
        store = make_store(server.url)
        await store.open()
        try:
            return await work(store)
        finally:
            await store.close()

    return asyncio.run(main())


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", TOKEN)
    with services.agl_server(tmp_path) as server:
        yield server


@pytest.fixture
def attempts(served, tmp_path):
    """The keys of two attempts that stay live, of a run whose trainer answers."""
    keys, over = [], threading.Event()

    def waits(task, llm):
        keys.append(llm)
        return over.wait()

    settings = {"model": "m", "engine": "scripted", "max_calls": 10**6, "adapters": []}
    trainer = agl.Trainer(**settings, server=served.url, run=tmp_path / "run")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(trainer.evaluate, waits, [{}, {}])
        try:
            wait_until(lambda: len(keys) == 2 or running.done())
            yield [llm.api_key for llm in keys]
        finally:
            over.set()


def test_each_route_refuses_no_key_and_the_key_of_another_attempt(served, attempts):
    async def end_one(store):
        await store.enqueue([Rollout("r", "other", {})])
        (claim,) = await store.claim("other", "runner", 1, 60)
        await store.finish(claim.attempt.id, Outcome(1.0))
        return claim.key, (await store.authorize(attempts[0])).attempt.id

    ended, victim = on_store(served, end_one)
    document, open_to_all = json.loads(request(served, "/openapi.json")[1]), set()
    listed = [(path, *each) for path, own in document["paths"].items() for each in own.items()]
    dashboard_data = ("/ui/api/overview", "get", {"security": [{"token": []}]})
    for path, method, operation in (*listed, dashboard_data):
        body = {"attempt_id": victim, "outcome": {"reward": 9}} if method == "post" else None
        needs = {name for each in operation["security"] for name in each}
        if not needs:
            open_to_all.add(path)
            continue
        wrong = attempts if needs == {"token"} else [TOKEN]
        for key in (None, "agl-guess", ended, *wrong):
            assert request(served, path, key, body)[0] == 401, (path, key)
    assert open_to_all == {"/health", "/openapi.json"}
    routes = web.Application().router
    routes.add_routes(Routes(None, HTTPService("127.0.0.1")).all())
    pages = {"/", "/ui", "/ui/{name}", "/ui/api/{view}"}
    assert {route.canonical for route in routes.resources()} == document["paths"].keys() | pages

    # Where an attempt's key is the right kind, it reaches that attempt alone.
    first = json.loads(request(served, "/v1/responses", attempts[0], {"input": "mine"})[1])
    follow = {"input": "?", "previous_response_id": first["id"]}
    assert [request(served, "/v1/responses", key, follow)[0] for key in attempts] == [200, 400]
    span = {"traceId": victim, "spanId": "ab" * 8, "name": "forged"}
    export = {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
    assert request(served, "/v1/traces", attempts[1], export)[0] == 200
    assert "forged" not in [span.name for span in on_store(served, lambda s: s.spans(victim))]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mongodb"])
def test_schemathesis_finds_no_server_error_in_the_store(kind, database, tmp_path):
    with services.agl_server(tmp_path, database(kind)[0], token=TOKEN) as server:
        fuzz(server, TOKEN, "^/(v1/store|v1/engine|metrics|health)", tmp_path)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_in_the_gateway(served, attempts, tmp_path):
    fuzz(served, attempts[0], "^/v1/(chat|completions|responses|messages|models|traces)", tmp_path)


def fuzz(server, key, paths, folder):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", "not_a_server_error,response_schema_conformance", "--no-color"]
    command += ["--header", f"Authorization: Bearer {key}", "--include-path-regex", paths]
    command += ["--phases", os.environ.get("FUZZ_PHASES", "fuzzing"), "--suppress-health-check=all"]
    command += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "15"), "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stdout[-6000:]
    assert "Traceback" not in server.log.read_text()


def test_a_body_that_is_too_large_or_too_deep_is_refused_unread(served, attempts):
    bomb = gzip.compress(b" " * 2**27 + b"{}", 1)
    for path, key in (
        ("/v1/chat/completions", attempts[0]),
        ("/v1/traces", attempts[0]),
        ("/v1/store/enqueue", TOKEN),
    ):
        status, text = request(served, path, key, b'{"a":' * 100_000)
        assert (status, "nests more than 100 levels" in text) == (400, True)
        assert request(served, path, key, bomb, {"Content-Encoding": "gzip"})[0] == 413
        with socket.create_connection(("127.0.0.1", served.port), timeout=20) as raw:
            head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\n"
            raw.sendall(f"{head}Content-Length: {10**10}\r\n\r\n".encode())
            assert raw.recv(100).startswith(b"HTTP/1.1 413")
    brackets = {"messages": [{"role": "user", "content": '\\"' + "[" * 500}]}
    assert request(served, "/v1/chat/completions", attempts[0], brackets)[0] == 200


def test_with_no_token_it_serves_loopback_alone(tmp_path):
    refused = run_agl("serve", "--host", "0.0.0.0", cwd=tmp_path)
    assert (refused.returncode, "needs a token" in refused.stderr) == (2, True)
    with services.agl_server(tmp_path) as server:
        senders = ({}, {"Origin": "https://page.example"}, {"Host": "rebound.example"})
        statuses = [request(server, "/v1/store/runs", None, {"limit": 1}, h)[0] for h in senders]
        assert statuses == [200, 401, 401]
        taken = run_agl("serve", "--port", server.port, cwd=tmp_path)
        assert (taken.returncode, "choose another --host or --port" in taken.stderr) == (2, True)


def test_a_rollout_that_is_given_up_raises_each_alert_once(tmp_path):
    async def work(store):
        await store.enqueue([Rollout(id, "run", {}, max_attempts=2) for id in "abcdefg"])
        crash = Outcome(None, "agent_error", "boom\nTraceback", retry=True)
        steps = Outcome(0.0, earnings=Earnings(0.0, step_rewards=[1.0, 2.0]))
        policys = Outcome(None, "timeout", earnings=Earnings(fault="policy", reason="timeout"))
        for outcome in (crash, crash, Outcome(1.0), steps, policys):
            (claim,) = await store.claim("run", "runner", 1, 60)
            for _ in ("once", "and repeated"):
                await store.finish(claim.attempt.id, outcome)
        for _ in range(2):
            await store.claim("run", "runner", 1, -1)
            await store.expire("run")

    with ModelServer() as hook:
        hook.script = lambda body: {}
        with services.agl_server(tmp_path, None, "--alert-webhook", f"{hook.url}/hush") as server:
            on_store(server, work)
            wait_until(lambda: len(hook.bodies) == 2)
            families = text_string_to_metric_families(request(server, "/metrics")[1])
            seen = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    alerts = sorted((body["rollout"], body["reason"]) for body in hook.bodies)
    assert alerts == [("a", "agent_error"), ("e", "runner_lost")]
    log = server.log.read_text()
    assert (log.count("used up its attempts"), "hush" in log) == (2, False)
    wanted = {
        ("agl_alerts_total",): 2,
        ("agl_queue_depth", "run"): 2,
        ("agl_rollouts", "run", "failed"): 3,
        ("agl_rollouts_collected_ratio", "run"): 0.4,
        ("agl_reward_mean", "run"): 2,
        ("agl_reward_variance", "run"): 1,
        ("agl_store_seconds_count", "claim"): 7,
    }
    assert {key: seen[key] for key in wanted} == wanted


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgresql", "mongodb"])
def test_what_waits_when_the_server_is_killed_is_sent_after_it(kind, database, tmp_path):
    run, claims = f"outbox-{tmp_path.name}", []

    async def work(store):
        await store.enqueue([Rollout(f"{run}-{n}", run, {}, max_attempts=1) for n in range(300)])
        claims.extend(await store.claim(run, "runner", 300, 600))
        await store.finish(claims[0].attempt.id, Outcome(1.0))
        await store.finish(claims[1].attempt.id, Outcome(None, "engine_error", retry=True))

    async def unnoticed(store):  # as if the kill had come just after the store's commit
        await store.finish(claims[-1].attempt.id, Outcome(None, "runner_lost", retry=True))
        return (await store.resource("agl.server", "agl.outbox.alert-webhook", 0)).value

    url = database(kind)[0]
    with ModelServer() as hook, ModelServer() as collector:
        hook.script = collector.script = lambda body: (503, {})
        flags = ["--alert-webhook", f"{hook.url}/hush", "--otlp-export", collector.url]
        with services.agl_server(tmp_path, url, *flags) as server:
            on_store(server, work)
            wait_until(lambda: hook.bodies and collector.bodies)
        assert "hush" not in on_store(types.SimpleNamespace(url=url), unnoticed)
        alerts, exports = [], []
        hook.script = lambda body: alerts.append(body["rollout"]) or {}
        collector.script = lambda body: exports.append(json.dumps(body)) or {}
        with services.agl_server(tmp_path, url, *flags):
            wait_until(lambda: (len(alerts), len(exports)) == (2, 3))
    assert sorted(alerts) == [f"{run}-1", f"{run}-299"]
    assert [sum(f'"{run}-{n}"' in each for each in exports) for n in (0, 1, 299)] == [1, 1, 1]


async def test_a_message_outlasts_its_server_and_is_tried_until_taken(tmp_path, monkeypatch):
    monkeypatch.setattr("agl_server._outbox._FIRST_PAUSE", 0.001)
    await (store := make_store(f"sqlite:///{tmp_path}/s.db")).open()
    await store.enqueue([Rollout("r", "run", {})])
    await store.finish((await store.claim("run", "runner", 1, 60))[0].attempt.id, Outcome(1.0))
    with ModelServer() as hook:
        hook.script = lambda body: {} if len(hook.bodies) > 5 else (503, {})
        to = Destination("--alert-webhook", hook.url, lambda _: True, webhook_body)
        await Outbox(store, to).ended(["r"])  # by a server that stops at once
        async with Outbox(store, to).sending() as outbox:
            await asyncio.to_thread(wait_until, lambda: len(hook.bodies) == 6, 30)
            await outbox._queue.join()
        async with Outbox(store, to).sending():
            await asyncio.sleep(0.1)
    await store.close()
    assert [body["rollout"] for body in hook.bodies] == ["r"] * 6


def test_no_secret_reaches_a_span_a_log_or_a_stored_config(database, tmp_path, monkeypatch, capfd):
    (tmp_path / "leaky.py").write_text(
        "import os, pathlib, agl\n"
        "def solve(task, llm):\n"
        f"    pathlib.Path({str(tmp_path / 'key')!r}).write_text(llm.api_key)\n"
        "    agl.emit_object([dict(os.environ), llm.api_key])\n"
        "    raise RuntimeError(llm.api_key)\n"
    )
    monkeypatch.setenv("AGL_TOKEN", TOKEN)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a-providers-key@secret")
    (logs := tmp_path / "logs").mkdir()
    with services.agl_server(logs, database("postgresql")[0]) as server:
        settings = {"model": "m", "engine": "scripted", "attempts": 1, "adapters": []}
        trainer = agl.Trainer(**settings, store=with_password(server.url), run=logs / "run")
        assert trainer.evaluate(f"{tmp_path / 'leaky.py'}:solve", [{}]).failed == 1
        with socket.create_connection(("127.0.0.1", server.port)) as raw:
            raw.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {TOKEN}\r\n\r\n".encode())
            raw.recv(100)
        stored = Stored(logs / "run")
    written = [path.read_text() for path in logs.rglob("*") if path.is_file()]
    everything = repr([stored.spans, stored.rollouts, stored.attempts, written, capfd.readouterr()])
    assert "RuntimeError: [key]" in everything and "PATH" in everything
    for secret in ("@secret", "%40secret", (tmp_path / "key").read_text()):
        assert secret not in everything


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("postgresql://me:p@ss@db/x?sslmode=require", "postgresql://me@db/x?sslmode=require"),
        ("postgresql://db/x?password=p&user=me", "postgresql://db/x?user=me"),
        ("mongodb://me:p@a:1,b:2/x", "mongodb://me@a:1,b:2/x"),
        ("http://:p@host:1", "http://host:1"),
        ("sqlite:////home/a:b@c.db", "sqlite:////home/a:b@c.db"),
    ],
)
def test_a_password_is_taken_out_of_any_url(url, public):
    assert without_password(url) == public


def test_a_trainer_is_told_what_is_wrong_with_its_server(served, monkeypatch):
    def error_of(**settings):
        with pytest.raises(agl.UsageError) as caught:
            agl.Trainer(model="m", engine="scripted", **settings).evaluate(None, [{}])
        return str(caught.value)

    assert "need a server" in error_of(runners=0)
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        assert "does not answer" in error_of(server=f"http://127.0.0.1:{bound.getsockname()[1]}")
    with ModelServer() as other:
        other.script = lambda body: {}
        assert "is no AGL server" in error_of(server=other.url)
    monkeypatch.setenv("AGL_TOKEN", "wrong")
    assert "set AGL_TOKEN" in error_of(server=served.url)


def test_two_runs_never_share_a_queue(served, tmp_path):
    trainer, over = (
        agl.Trainer(model="m", engine="scripted", server=served.url, queue="q"),
        threading.Event(),
    )
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(
            trainer.evaluate, lambda task, llm: over.wait() and len(ask(llm, "?")), [{}]
        )
        wait_until(lambda: on_store(served, lambda store: store.unfinished("queue:q")))
        try:
            with pytest.raises(agl.UsageError, match="another run is training on the queue 'q'"):
                trainer.evaluate(None, [{}])
        finally:
            over.set()
        assert first.result().succeeded == 1
