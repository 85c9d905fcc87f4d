"""Every view of a real model's run, with hostile text in it, and the reader's place in them."""

import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import services
from harness import (
    BANDIT,
    agl_in_thread,
    ask,
    evaluate,
    fit_bandit,
    picture,
    post,
    say,
    showing,
    vllm_reply,
    wants_b,
)
from playwright.sync_api import expect

import agl

from .pages import click, refresh, shown, tab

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
    with agl_in_thread("ui", folder / "run") as stored.url:
        yield stored


def test_every_view_of_a_training_run(trained, page):
    page.goto(trained.url)
    main = shown(page, "overview")
    expect(main.locator(".finding").first).to_contain_text("cut off at their token limit")
    expect(main.locator(".chart")).to_have_count(8)
    names = ["reward", "reward_p50", "step_kl", "rate_factor", "entropy", "kl", "grad_norm", "loss"]
    for chart, name in enumerate(names):
        plot = main.locator(".chart").nth(chart)
        plot.hover(position={"x": plot.bounding_box()["width"] - 5, "y": 20})
        value, step = re.match(
            r".*?: (\S+) at step (\d)", plot.get_attribute("data-reading")
        ).groups()
        assert (float(value), step) == (pytest.approx(trained.metrics[4][name], rel=1e-3), "4")
    page.get_by_role("button", name="Dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 18, 24)")
    page.get_by_label("Metric").select_option(f"reward/{ATTACK}")
    shown(page, "overview-dark")

    expect(click(page, "Rollouts", "rollouts").locator("tbody tr")).to_have_count(50)
    expect(click(page, "Next", "older").locator("tbody tr")).to_have_count(50)
    chosen = next(
        t
        for t in trained.trajectories
        if max(t.rollout.notes.get("advantages", {0: 0}).values()) > 0.01
    )
    page.get_by_role("searchbox").fill(chosen.rollout.task["q"][:12].upper())
    page.get_by_label("Step").fill(str(chosen.rollout.step))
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
    expect(tab(page, "Tasks", "compare").locator("tbody tr")).to_have_count(6)
    expect(click(page, "Name 5 fish", "compare-one").locator(".halves .card").last).to_contain_text(
        "5 fish"
    )
    expect(click(page, "Prompts", "no-prompts")).to_contain_text("tunes no prompt")
    dropped, total = sum(bool(each.dropped) for each in trained.rollouts), len(trained.rollouts)
    expect(click(page, "Dropped", "dropped")).to_contain_text(f"{dropped} of {total} ")
    expect(main).to_contain_text("raised an error")
    click(page, "agent error", "errors").locator("tbody a").first.click()
    expect(main.locator("pre.bad")).to_contain_text(ATTACK)
    shown(page, "failed")

    page.set_viewport_size({"width": 390, "height": 800})
    click(page, "Overview", "phone")
    click(page, "Rollouts", "phone-table")
    assert page.evaluate("(t => t.scrollWidth <= t.clientWidth)(document.querySelector('.table'))")
    page.goto(f"{trained.url}/ui/#rollout?id=none")
    expect(main).to_contain_text("not found")
    expect(tab(page, "Overview").locator(".chart")).to_have_count(8)


def test_on_a_server_it_asks_for_the_token_shows_prompt_diffs_and_follows_a_run(page, tmp_path):
    def prompted(task, llm, prompt=PROMPT):
        ask(llm, text := prompt.format(**task))
        return text.count("Letter:")

    store = {"store": f"sqlite:///{tmp_path}/server.db"}
    with services.agl_server(tmp_path, token="s3cret") as server, ThreadPoolExecutor(1) as pool:
        page.goto(server.url)
        shown(page, "sign-in").get_by_label("Token").fill("wrong")
        expect(page.locator("main")).not_to_contain_text("token is wrong")
        page.get_by_role("button", name="Open").click()
        expect(page.locator("main")).to_contain_text("That token is wrong")
        page.get_by_label("Token").fill("s3cret")
        page.get_by_role("button", name="Open").click()
        expect(page.locator("main")).to_contain_text("No rollouts yet")

        pool.submit(fit_bandit, prompted, tmp_path, TASKS, algorithm="apo", **store).result()
        expect(page.locator(".tiles b").first).to_have_text("2")  # with no reload
        main = click(page, "Prompts", "prompts")
        expect(main.locator("ins").first).to_contain_text("birds")
        expect(main.locator("pre").last).to_have_text(PROMPT.template)


@pytest.mark.slow
def test_the_reader_keeps_their_place_while_two_runs_go_on(page, tmp_path):
    tasks = [{"question": f"{place} {n}"} for n in range(4) for place in ("École", "Lycée")]
    gates = {"a": threading.Semaphore(200), "b": threading.Semaphore(0)}

    def train(name):
        def agent(task, llm):
            gates[name].acquire()
            return wants_b(task, llm)

        settings = {"engine": BANDIT, "model": f"bandit {name} in {tmp_path}", "adapters": []}
        settings |= {"store": f"sqlite:///{tmp_path}/server.db", "steps": 5}
        agl.Trainer(run=tmp_path / f"run-{name}", **settings).fit(agent, tasks)

    with services.agl_server(tmp_path) as server, ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(train, "a")
            page.goto(server.url)
            main, picker = page.locator("main"), page.get_by_label("Run")
            expect(main.locator(".tiles b").first).to_have_text("3")
            box = main.locator(".chart").first.bounding_box()
            page.mouse.move(box["x"] + box["width"] * 0.6, box["y"] + 30)
            page.mouse.down()
            page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 30)
            page.mouse.up()
            expect(main).to_contain_text("Steps 2 to 3")

            page.set_viewport_size({"width": 1360, "height": 500})  # room to scroll past new rows
            click(page, "Rollouts", "live")
            search = page.get_by_role("searchbox")
            search.fill("question")  # a key, and no value
            expect(main).to_contain_text("No rollout fits")
            search.fill("école")
            expect(main).to_contain_text("128 found")
            page.mouse.wheel(0, 300)
            page.wait_for_function("() => scrollY == 300")
            row = main.locator(
                f"tr[data-key='{main.locator('tbody tr').nth(8).get_attribute('data-key')}']"
            )
            place = row.bounding_box()["y"]

            second = pool.submit(train, "b")
            expect(picker.locator("option")).to_have_text(["run-a", "run-b"])
            gates["a"].release(10**4)
            expect(main).to_contain_text("160 found")
            expect(search).to_be_focused()
            assert row.bounding_box()["y"] == pytest.approx(place, abs=2)  # with new rows above it
            expect(picker.locator("option:checked")).to_have_text("run-a")
            links = page.evaluate("[...document.links].map((link) => link.hash)")
            assert all(f"run={picker.input_value()}" in link for link in links)

            row.get_by_role("link").first.click()
            expect(main).to_contain_text("Conversation")
            page.go_back()
            expect(search).to_be_focused()
            assert search.input_value() == "école"
            assert row.bounding_box()["y"] == pytest.approx(place, abs=2)
            search.blur()
            refresh(page)
            expect(search).to_have_value("école")
            page.go_back()
            expect(main).to_contain_text("Steps 2 to 3")
        finally:
            for gate in gates.values():
                gate.release(10**4)
        first.result(), second.result()


def test_runs_overlay_and_rollouts_sort(trained, finished, visit, page):
    main = visit(trained.result.run.parent, finished.folder, view="runs", name="overlay")
    expect(main.locator(".chart").first.locator(".curve")).to_have_count(2)
    expect(main.locator("tr", has_text="tasks_per_step")).to_have_text("tasks_per_step84")
    expect(main.locator("tr", has_text="group_size")).to_have_count(0)

    tab(page, "Rollouts")
    page.get_by_label("Order").select_option("highest")
    rewards = [float(text) for text in shown(page).locator("td.reward").all_inner_texts()]
    known = sorted(each.reward for each in trained.rollouts if each.reward is not None)
    assert rewards == known[::-1][:50]


def test_another_site_cannot_read_it_and_bad_queries_are_refused(trained):
    api = types.SimpleNamespace(base_url=f"{trained.url}/ui/", api_key="")
    assert post(api, None, path="api/dropped")[0] == 200
    for headers in ({"Origin": "https://example.com"}, {"Host": "example.com"}):
        assert post(api, None, headers, path="api/dropped")[0] == 401
    for query in ("step=-1", f"step={10**30}", "mode=all", "least=nan", "order=best", "text=%00"):
        assert post(api, None, path=f"api/rollouts?{query}")[0] == 400
    assert post(api, None, path="..%2F_routes.py")[0] == 404


def test_a_rollouts_images_are_shown_and_no_other_host_is_asked(server, tmp_path, visit, page):
    def looking(task, llm):
        return len(ask(llm, showing(task["shot"], ATTACK) + showing("http://localhost:9/a.png")))

    server.script = lambda body: vllm_reply(body, "Seen.")
    stored = evaluate(looking, server, tmp_path, [{"shot": picture()}], adapters=[])
    main = visit(tmp_path, view=f"rollout?id={stored.rollouts[0].id}")
    expect(images := main.locator("img")).to_have_count(2)  # the message's and the task's
    for image in images.all():
        expect(image).to_have_js_property("naturalWidth", 24)
    expect(main.locator(".message").first).to_contain_text("[image http://localhost:9/a.png]")
    assert "agl-image" not in shown(page, "images").inner_text()
