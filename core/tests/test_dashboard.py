"""Every view, in Chromium, on real runs. AGL_SCREENSHOTS names a folder to keep pictures in."""

import contextlib
import os
import re
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import services
from harness import AGL, ask, fit_bandit, post, run_agl, say, wants_b
from playwright.sync_api import expect

import agl

ATTACK = '<img src=x onerror="window.attacked=1"><script>window.attacked=1</script>'
PROMPT = agl.PromptTemplate("<b>Pick</b> a letter.\nTask: {q}\nLetter:")
TASKS = [{"q": f"Name {n} birds. {ATTACK}"} for n in range(8)]
VAL = [{"q": f"Name {n} fish. {ATTACK}"} for n in range(6)]


def agent(task, llm):
    with agl.agent("writer"):
        draft = ask(llm, task["q"])
    with agl.span(ATTACK):
        agl.emit_object({"found": ATTACK})
    if task == TASKS[3]:
        raise RuntimeError(ATTACK)
    with agl.agent(ATTACK):
        history = [*say(task["q"]), {"role": "assistant", "content": draft}, *say("Again.")]
        final = post(llm, {"messages": history})[1]["choices"][0]["message"]["content"]
    return sum(map(str.isascii, draft + final)) / 8


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    rewards = [{"use": "agent", "name": ATTACK}, {"use": "human", "share": 0.2}]
    settings = {"model": tiny, "engine": "torch", "max_tokens": 4, "learning_rate": 3e-3}
    settings |= {"group_size": 4, "steps": 4, "val_every": 2, "attempts": 2, "kl_coef": 0.01}
    stored = fit_bandit(agent, folder, TASKS, VAL, rewards=rewards, **settings)
    with dashboard(folder) as stored.url:
        yield stored


@contextlib.contextmanager
def dashboard(folder):
    command = [*AGL, "ui", folder / "run", "--port", port := services.free_port()]
    with services.Process(command, folder / "ui.log", port) as process:
        yield process.url


@pytest.fixture
def page(program):
    """It fails the test on a script's error, on any other origin, and if a trace's script runs."""
    problems = []
    with services.browser(program("chromium")) as browser:
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "request", lambda r: r.url.startswith("http://127.0.0.1:") or problems.append(r.url)
        )
        expect.set_options(timeout=30_000)
        yield page
        assert not page.evaluate("window.attacked")
    assert problems == []


def shown(page, name):
    page.wait_for_function("() => document.querySelector('main').dataset.shown === location.hash")
    expect(page.locator("main img, main script, #notice:visible")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not re.search(r"undefined|\[object|NaN", page.inner_text("main"))
    if folder := os.environ.get("AGL_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")
    return page.locator("main")


def click(page, text, name):
    before = page.url
    page.get_by_role("link", name=text).first.click()
    page.wait_for_url(lambda url: url != before)
    return shown(page, name)


def test_every_view_of_a_training_run(trained, page):
    page.goto(trained.url)
    main = shown(page, "overview")
    expect(main.locator(".finding").first).to_contain_text("cut off at their token limit")
    curves = page.evaluate("[...document.querySelectorAll('.chart')].map(c => c.data[0].y)")
    names = ("reward", "reward_p10", "entropy", "step_kl", "grad_norm", "loss")
    assert curves == [[trained.metrics[step][name] for step in (1, 2, 3, 4)] for name in names]
    page.get_by_role("button", name="Dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 18, 24)")
    page.get_by_label("Metric").select_option(f"reward/{ATTACK}")
    shown(page, "overview-dark")

    expect(click(page, "Rollouts", "rollouts").locator("tbody tr")).to_have_count(50)
    expect(click(page, "Older", "older").locator("tbody tr")).to_have_count(50)
    chosen = next(
        t
        for t in trained.trajectories
        if max(t.rollout.notes.get("advantages", {0: 0}).values()) > 0.01
    )
    page.get_by_role("searchbox").fill(chosen.rollout.task["q"][:12].upper())
    page.get_by_label("Step").fill(str(chosen.rollout.step))
    page.get_by_role("button", name="Search").click()
    expect(main.locator("tbody tr")).to_have_count(4)

    click(page, chosen.rollout.id[:8], "rollout")
    expect(main.locator(".message pre").first).to_have_text(chosen.rollout.task["q"])
    expect(main.locator(".trained .tokens i")).to_have_count(
        sum(len(c.response_ids) for c in chosen.triplets)
    )
    expect(main.locator(".message:not(.reply) mark")).to_have_count(0)
    expect(main.locator(".span")).to_have_count(len(chosen.spans))
    expect(main.locator(".span summary", has_text=ATTACK)).to_have_count(2)

    expect(click(page, "train group", "group").locator(".members > .card")).to_have_count(4)
    expect(main).to_contain_text(f"{next(iter(chosen.rollout.notes['advantages'].values())):+.3f}")

    page.get_by_role("button", name="Light").click()
    expect(click(page, "Before and after", "compare").locator("tbody tr")).to_have_count(6)
    expect(click(page, "Name 5 fish", "compare-one").locator(".halves .card").last).to_contain_text(
        "5 fish"
    )
    expect(click(page, "Prompts", "no-prompts")).to_contain_text("tunes no prompt")
    expect(click(page, "Dropped", "dropped")).to_contain_text("raised an error")
    click(page, "agent error", "errors").locator("tbody a").first.click()
    expect(main.locator("pre.bad")).to_contain_text(ATTACK)
    shown(page, "failed")

    waiting = sum(r.dropped == "awaiting_review" for r in trained.rollouts)
    expect(click(page, "Review", "review")).to_contain_text(f"{waiting} waiting")
    page.get_by_label("Score").first.fill("0.5")
    page.get_by_role("button", name="Score").first.click()
    expect(main).to_contain_text(f"{waiting - 1} waiting")

    page.set_viewport_size({"width": 390, "height": 800})
    click(page, "Overview", "phone")
    page.goto(f"{trained.url}/ui/#rollout?id=none")
    expect(main).to_contain_text("not found")


def test_on_a_server_it_asks_for_the_token_shows_prompt_diffs_and_follows_a_run(page, tmp_path):
    def prompted(task, llm, prompt=PROMPT):
        ask(llm, text := prompt.format(**task))
        return text.count("Letter:")

    store = {"store": f"sqlite:///{tmp_path}/server.db"}
    with services.agl_server(tmp_path, token="s3cret") as server, ThreadPoolExecutor(1) as pool:
        page.goto(server.url)
        shown(page, "sign-in").get_by_label("Token").fill("s3cret")
        page.get_by_role("button", name="Open").click()
        expect(page.locator("main")).to_contain_text("No rollouts yet")

        pool.submit(fit_bandit, prompted, tmp_path, TASKS, algorithm="apo", **store).result()
        expect(page.locator(".tiles b").first).to_have_text("2")  # with no reload
        main = click(page, "Prompts", "prompts")
        expect(main.locator("ins").first).to_contain_text("birds")
        expect(main.locator("pre").last).to_have_text(PROMPT.template)


def test_another_site_cannot_read_it_and_bad_queries_are_refused(trained):
    api = types.SimpleNamespace(base_url=f"{trained.url}/ui/", api_key="")
    assert post(api, None, path="api/dropped")[0] == 200
    for headers in ({"Origin": "https://example.com"}, {"Host": "example.com"}):
        assert post(api, None, headers, path="api/dropped")[0] == 401
    for query in ("step=-1", f"step={10**30}", "mode=all", "text=%00"):
        assert post(api, None, path=f"api/rollouts?{query}")[0] == 400
    assert post(api, None, path="..%2Froutes.py")[0] == 404


def test_it_will_not_show_a_run_to_the_network_without_a_token(tmp_path):
    fit_bandit(wants_b, tmp_path, steps=1)
    done = run_agl("ui", tmp_path / "run", "--host", "0.0.0.0")
    assert done.returncode == 2 and "needs a token" in done.stderr
    assert "no such run" in run_agl("ui", tmp_path / "absent").stderr
