"""The page, in Chromium, on real runs. AGL_SCREENSHOTS names a folder to keep pictures in."""

import contextlib
import json
import os
import shlex

import pytest
import services
from harness import (
    BANDIT,
    ROOT,
    agent_file,
    ask,
    evaluate,
    picture,
    run_agl,
    showing,
    spawn_agl,
    summary,
    vllm_reply,
    write_jsonl,
)
from test_docs import commands

import agl
from agl_command_report._curve import curve

ATTACK = '</pre><img src="http://127.0.0.1:9/x"><script>document.title="!"</script>{{ 7 * 7 }}'
KEY = "sk-" + "Ab1" * 12
PROMPT = agl.PromptTemplate("<b>Answer</b>: {question}")


@pytest.fixture
def opened(program, request):
    """Writes a run's page and opens it. Fails on any request, any script and any overflow.

    The browser's event loop takes this thread, so a test calls this last.
    """
    with contextlib.ExitStack() as stack:

        def show(folder, *arguments):
            done = run_agl(*arguments or ("report", "run", "report.html"), cwd=folder)
            assert done.returncode == 0, done.stderr
            browser, requests = stack.enter_context(services.browser(program("chromium"))), []
            page = browser.new_page(viewport={"width": 1100, "height": 800})
            page.on("request", lambda each: requests.append(each.url))
            page.goto(url := (folder / done.stdout.strip()).as_uri())
            assert requests == [url] and not page.locator("script, a, [src^=http]").count()
            if pictures := os.environ.get("AGL_SCREENSHOTS"):
                page.screenshot(path=f"{pictures}/{request.node.name}.png", full_page=True)
            page.set_viewport_size({"width": 380, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
            return page

        yield show


@pytest.mark.slow
def test_a_training_run_by_the_page_and_the_command_that_repeats_it(opened, tmp_path):
    agent_file(tmp_path, "def solve(task, llm): return ask(llm, task['q']) == task['answer']")
    tasks = [{"q": f"Pick {n}.", "answer": "b", "kind": "ab"[n % 2]} for n in range(24)]
    write_jsonl(tmp_path / "my tasks.jsonl", tasks[:8])
    write_jsonl(tmp_path / "val.jsonl", tasks[8:])
    (tmp_path / "config.yaml").write_text("adapters: []\nval_every: 2\nval_temperature: 1.0")
    flags = ["--train", "my tasks.jsonl", "--val", "val.jsonl", "--config", "config.yaml"]
    flags += ["--model", f"bandit in {tmp_path}", "--set", f"engine={BANDIT}", "--steps", "4"]
    done = run_agl("train", "agent.py:solve", *flags, "--run", "runs/first", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    ((_, *arguments),) = commands((ROOT / "docs/report.md").read_text())
    status, page = summary(tmp_path / "runs/first"), opened(tmp_path, *arguments)
    before, after, change = (status[name] for name in ("before", "after", "change"))
    figures = [f"{each['mean_reward']:.3f}" for each in (before, after)]
    assert page.locator(".figure").all_inner_texts() == [*figures, f"{change['difference']:+.3f}"]
    assert f"{change['low']:+.3f} to {change['high']:+.3f}" in page.inner_text("body")
    assert page.locator("circle").count() == len(status["validation"]) == 3
    command = shlex.split(page.inner_text(".command").replace("\\\n", ""))[1:]
    assert spawn_agl(*command, "--run", "again", cwd=tmp_path).returncode == 0
    first, again = (
        json.loads((tmp_path / n / "run.json").read_text()) for n in ("runs/first", "again")
    )
    assert (first["settings"], first["data"]) == (again["settings"], again["data"])


def test_fixed_and_broken_tasks_stay_text_and_hold_no_secret(opened, server, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", own := "plain-words-of-the-shop")

    def solve(task, llm):
        reply = ask(
            llm, showing(picture(), f"{task['question']} {'x' * 900} {KEY} {own} {'y' * 2000}")
        )
        if reply.startswith("new") and task["n"] == 3:
            raise RuntimeError(f"{ATTACK} {KEY}")
        return float(reply.startswith("new") != (task["n"] == 3))

    function = {"name": "pay", "arguments": '{"password": "hunter22"}'}
    calls = [{"id": "c", "type": "function", "function": function}]
    server.script = lambda body: vllm_reply(body, f"{body['model']} {ATTACK}", calls)
    tasks = [{"question": ATTACK, "n": n, ATTACK: ATTACK, "api_key": "hunter22"} for n in range(4)]
    settings = {"endpoint": f"{server.url}?key=hunter22", "adapters": [], "by": "question"}
    trainer = agl.Trainer(model="new", run=tmp_path / "run", **settings)
    trainer.evaluate(solve, tasks, baseline="old", samples=2)
    run_agl("report", "run", "bare.html", "--examples", "0", cwd=tmp_path)
    bare = (tmp_path / "bare.html").read_text()
    assert "Fixed: 3" in bare and "<details" not in bare
    page = opened(tmp_path)
    assert page.locator("h3").all_inner_texts() == ["Fixed: 3", "Broken: 1"]
    replies = page.locator("details").first.locator("pre.assistant").all_inner_texts()
    call = 'pay({"password": "[hidden]"})'
    assert replies == [f"{model} {ATTACK}\n{call}" for model in ("old", "new")]
    assert ATTACK in page.inner_text("pre.bad")
    assert page.evaluate("document.images[0].naturalWidth") == 24
    assert not [each for each in (KEY[:12], own, "hunter22") if each in page.content()]


@pytest.mark.slow
def test_a_tuned_prompt_is_shown_beside_the_first(opened, server, tmp_path):
    def solve(task, llm, prompt=PROMPT):
        return float(ask(llm, prompt.format(**task)) == "yes")

    def script(body):
        text = body["messages"][-1]["content"]
        if "<prompt>" in text:
            return vllm_reply(body, "<prompt>Agree: {question}</prompt>")
        return vllm_reply(body, "yes" if text.startswith("Agree") else "no")

    server.script, tasks = script, [{"question": f"{n}?"} for n in range(8)]
    settings = {"model": "m", "endpoint": server.url, "adapters": [], "run": tmp_path / "run"}
    result = agl.Trainer(algorithm="apo", steps=1, **settings).fit(solve, tasks[:4], tasks[4:])
    page = opened(tmp_path)
    texts = page.locator("section", has_text="The tuned prompt").locator("pre").all_inner_texts()
    assert texts == ["<b>Answer</b>: {question}", result.prompts["prompt"]]
    assert "algorithm='apo'" in page.inner_text(".command")
    tokens = json.loads((tmp_path / "run/spent.json").read_text())["tokens"]
    assert f"{tokens:,}" in page.locator("section", has_text="Cost").first.inner_text()


@pytest.mark.slow
def test_a_run_in_which_nothing_succeeded_claims_nothing(opened, server, tmp_path):
    evaluate(lambda task: 1 / 0, server, tmp_path, adapters=[], attempts=1)
    assert opened(tmp_path).locator(".figure").all_inner_texts() == ["no score"]


@pytest.mark.parametrize("values", [(0, 0), (-3e6, 1e-3), (1e12, 1e12), (0.5, 0.5001)])
def test_the_curve_stays_inside_its_chart(values):
    history = {n: {"val_reward": v, "reward": float("nan")} for n, v in enumerate(values)}
    drawn = curve(history)
    assert all(12 <= point[1] <= 232 for point in drawn["points"]) and not drawn["training"]
    assert 2 <= len(drawn["levels"]) <= 8


def test_a_mistake_exits_2_and_overwrites_nothing(tmp_path):
    assert "no such run" in run_agl("report", tmp_path / "absent", tmp_path / "x.html").stderr
    done = run_agl("report", tmp_path, tasks := write_jsonl(tmp_path / "tasks.jsonl", [{}]))
    assert done.returncode == 2 and tasks.read_text() == "{}\n"
