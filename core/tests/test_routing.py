"""Calls land where they belong, or the run says that they did not."""

import asyncio
import contextlib
import json
import multiprocessing.pool
import queue
import sys
import threading

import openai
import pytest
from harness import ModelServer, agent_file, evaluate, say, text_of

import agl


@pytest.fixture
def provider(monkeypatch):
    with ModelServer() as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        yield running


def chat(client, text):
    return client.chat.completions.create(model="m", messages=say(text))


def texts(stored):
    return [[text_of(call) for call in each.triplets] for each in stored.trajectories]


def test_a_judge_at_the_address_in_the_environment_is_left_alone(server, provider, tmp_path):
    policy, judge = openai.OpenAI(), openai.OpenAI(base_url=provider.url)

    def solve(task):
        for name, client in (("policy", policy), ("judge", judge)):
            chat(client, name)
            chat(client.with_options(timeout=9), name)
        return 1

    assert texts(evaluate(solve, server, tmp_path)) == [["re: policy"] * 2]
    assert [body["messages"] for body in provider.bodies] == [say("judge")] * 2
    assert "its calls are left alone" in (tmp_path / "run/run.log").read_text()


def stops(*arguments, **settings):
    """The message with which the run is told to stop."""
    try:
        stored = evaluate(*arguments, **settings)
    except agl.UsageError as error:
        return str(error)
    return next(span.error for spans in stored.spans for span in spans if span.kind == "fatal")


def by_a_framework(url):
    import agents

    def ask(model):
        provider = agents.OpenAIProvider(
            base_url=url if model == "judge" else None, use_responses=False
        )
        settings = agents.RunConfig(model_provider=provider)
        asyncio.run(agents.Runner.run(agents.Agent("a", model=model), model, run_config=settings))

    return ask


def built_before_agl(url):
    clients = {"policy": openai.OpenAI(), "judge": openai.OpenAI(base_url=url)}
    for client in clients.values():
        del client.base_url._agl_origin
    return lambda model: clients[model].chat.completions.create(model=model, messages=say(model))


@pytest.mark.parametrize("build", [by_a_framework, built_before_agl])
def test_a_client_that_may_be_a_judges_stops_the_run_until_told(server, provider, tmp_path, build):
    ask = build(provider.url)

    def solve(task):
        for model in ("policy", "judge"):
            with contextlib.suppress(Exception):
                ask(model)
        return 1

    assert "set policy_models=policy" in stops(solve, server, tmp_path / "1", adapters=[])
    assert server.bodies == provider.bodies == []
    stored = evaluate(solve, server, tmp_path / "2", adapters=[], policy_models="policy")
    assert texts(stored) == [["re: policy"]]
    assert [body["model"] for body in provider.bodies] == ["judge"]
    assert texts(evaluate(solve, server, tmp_path / "3", adapters=[], policy_models="[]")) == [[]]


def test_with_the_variable_unset_such_clients_need_no_word(server, tmp_path):
    with ModelServer() as provider:
        provider.script = lambda body: {
            "choices": [{"message": {"role": "assistant", "content": "1"}}]
        }
        asks = by_a_framework(provider.url), built_before_agl(provider.url)
        solve = lambda task: len([ask(m) for ask in asks for m in ("policy", "judge")])  # noqa: E731
        assert texts(evaluate(solve, server, tmp_path, adapters=[])) == [["re: policy"] * 2]
    assert [body["model"] for body in provider.bodies] == ["judge"] * 2


def test_a_doubt_in_a_process_that_the_agent_started_stops_the_run(server, provider, tmp_path):
    ask = built_before_agl(provider.url)

    def solve(task):
        child = multiprocessing.get_context("fork").Process(target=ask, args=["judge"])
        child.start()
        child.join()
        return 1

    assert "asks for 'judge'" in stops(solve, server, tmp_path, adapters=[])


POOLS = """
import concurrent.futures, functools, multiprocessing, openai
def call(text):
    openai.OpenAI().chat.completions.create(model="m", messages=say(text))
def serve(jobs, results):
    for work in (lambda: call(jobs.get()), lambda: agl.emit_reward(1)):
        try:
            work()
        except agl.UsageError as error:
            results.put(str(error))
context = multiprocessing.get_context({!r})
executor = concurrent.futures.ProcessPoolExecutor(1, context)
pool = functools.cache(lambda: context.Pool(1))
def solve(task):
    executor.submit(call, f"a{{task['n']}}").result()
    pool().map(call, [f"b{{task['n']}}"])
    if task["n"]:
        jobs, results = context.Queue(), context.Queue()
        jobs.put("whose?")
        context.Process(target=serve, args=(jobs, results)).start()
        assert "hand it `llm`" in results.get() and "would be lost" in results.get()
    return 1
"""


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_call_in_another_process_is_its_own_rollouts_or_an_error(
    server, provider, tmp_path, start
):
    agent, tasks = agent_file(tmp_path, POOLS.format(start)), [{"n": 0}, {"n": 1}]
    stored = evaluate(agent, server, tmp_path, tasks, adapters=[], concurrency=1, timeout=90)
    assert (texts(stored), provider.bodies) == ([["re: a0", "re: b0"], ["re: a1", "re: b1"]], [])
    assert stored.result.succeeded == 2


def test_threads_that_one_rollout_started_serve_another_too(server, provider, tmp_path):
    jobs, shared = queue.Queue(), []

    def serve():
        for _ in range(2):
            llm, text = jobs.get()
            chat(openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key), text)
            jobs.task_done()

    def solve(task, llm):
        if not shared:
            shared.append(multiprocessing.pool.ThreadPool(1))
            threading.Thread(target=serve, daemon=True).start()
        shared[0].apply(chat, (openai.OpenAI(), f"a{task['n']}"))
        jobs.put((llm, f"b{task['n']}"))
        jobs.join()
        return 1

    stored = evaluate(solve, server, tmp_path, [{"n": 0}, {"n": 1}], concurrency=1, timeout=20)
    shared[0].close()
    assert texts(stored) == [["re: a0", "re: b0"], ["re: a1", "re: b1"]]


def test_a_call_from_outside_any_rollout_stops_the_run_unless_it_is_a_judges(
    server, provider, tmp_path
):
    jobs = queue.Queue()

    def serve():
        for _ in range(2):
            with contextlib.suppress(agl.UsageError):
                chat(openai.OpenAI(), jobs.get())
            jobs.task_done()

    def solve(task):
        jobs.put("whose?")
        jobs.join()
        return 1

    threading.Thread(target=serve, daemon=True).start()
    assert "belongs to no rollout" in stops(solve, server, tmp_path / "1", adapters=[])
    assert provider.bodies == []
    stored = evaluate(solve, server, tmp_path / "2", adapters=[], policy_models="other")
    assert (stored.result.succeeded, len(provider.bodies)) == (1, 1)


def test_a_commands_embeddings_reach_its_provider_with_the_users_key(server, provider, tmp_path):
    provider.script = lambda body: {"data": [{"embedding": [0.5]}]}
    source = """
llm = agl.LLM(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], "m")
ask(llm, "hi")
print(json.dumps(post(llm, {"input": "tides"}, path="/embeddings")[1]))
"""
    command = f"{sys.executable} {agent_file(tmp_path, source).removesuffix(':solve')}"

    def reward(task, output):
        return json.loads(output)["data"][0]["embedding"][0]

    stored = evaluate(None, server, tmp_path, command=command, reward=reward)
    assert (stored.result.mean_reward, texts(stored)) == (0.5, [["re: hi"]])
    assert (provider.bodies, provider.keys) == ([{"input": "tides"}], ["Bearer not-a-key"])
