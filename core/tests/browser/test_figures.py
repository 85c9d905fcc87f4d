"""The figures on the page are the run's."""

import asyncio
import json
import re
import shutil

import pytest
import services
from harness import Stored, ask, fit_bandit, vllm_reply, wants_b
from playwright.sync_api import expect

import agl
from agl.plugin import Outcome, Rollout
from agl.serving import open_store

from . import runs
from .figures import assert_figures_agree, status_of
from .pages import beside_the_browser, click, column, go, refresh, shown, tab, tile

by_signal = pytest.mark.slow  # such a run needs a process of its own


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("finished", "finished"),  # with failures, and with an evaluation in its folder
        pytest.param("interrupted", "stopped", marks=by_signal),
        pytest.param("killed", "dead", marks=by_signal),
        pytest.param("cut_short", "stopped", marks=by_signal),
        ("evaluated_twice", "finished"),
        ("recorded", "stopped"),
    ],
)
def test_every_figure_equals_the_status_and_a_count(request, visit, page, name, state):
    made = request.getfixturevalue(name)
    visit(made.folder, name=name)
    assert_figures_agree(page, made.run, state)


def test_every_figure_of_a_live_run_does_too(visit, page, tmp_path):
    with runs.live_training(tmp_path):
        visit(tmp_path, name="live")
        status = assert_figures_agree(page, tmp_path / "run", "running")
        assert (status["step"], status["rollouts"]["running"]) == (1, 11)


def test_each_of_two_evaluations_has_its_own_score_model_data_and_baseline(
    evaluated_twice, visit, page
):
    headings = visit(evaluated_twice.folder).locator("h2 a")
    expect(tile(page, "Score").locator("b")).to_have_text(["0.375", "0.750"])
    expect(headings).to_have_text([re.compile(f"of new on .*/{n}.jsonl") for n in ("hard", "easy")])
    expect(tile(page, "Baseline")).to_have_text("Baseline0.250old8 of 8 tasks scored")
    main = click(page, "1 broken", "broken")
    expect(main.locator("h1 + p")).to_contain_text("2 fixed, 1 broken; 5 still wrong")
    expect(main.locator(".halves h2")).to_have_text(["Baseline old", "Model new"])
    expect(column(page, "Change")).to_have_text(["-1.000"])


def test_failed_validation_tasks_are_among_the_dropped(finished, visit, page):
    dropped = [each.mode for each in Stored(finished.run).rollouts if each.dropped]
    assert dropped.count("val") == 4
    expect(
        visit(finished.folder, view="dropped", name="dropped").locator("h1 + p")
    ).to_contain_text(f"{len(dropped)} of 51 rollouts dropped")


@by_signal
def test_a_killed_run_has_nothing_under_way(killed, visit, page):
    visit(killed.folder)
    expect(tile(page, "Rollouts")).to_contain_text("21 finished, 11 cancelled")
    main = tab(page, "Rollouts", "killed-rollouts")
    expect(main.locator("tbody")).not_to_contain_text(re.compile("under way|queued"))
    expect(main.locator("tbody tr", has_text="interrupted")).to_have_count(16)


@by_signal
def test_after_ctrl_c_the_finished_rollouts_of_the_lost_step_are_interrupted_too(
    interrupted, visit, page
):
    main = visit(interrupted.folder, view="dropped")
    expect(main.locator("tr", has_text="interrupted").locator("td").nth(1)).to_have_text("16")
    click(page, "interrupted")
    expect(column(page, "Step")).to_have_text(["2"] * 16)
    expect(main.locator("tbody tr", has_text="cancelled")).to_have_count(11)


@by_signal
def test_the_unfinished_tasks_of_an_interrupted_evaluation_have_not_failed(cut_short, visit, page):
    expect(main := visit(cut_short.folder)).not_to_contain_text("failed")
    expect(main).to_contain_text("It stopped: it was interrupted")
    expect(tile(page, "Score")).to_contain_text("3 of 4 tasks scored, 1 unfinished")


def test_the_unfinished_tasks_of_a_live_evaluation_have_not_failed(visit, page, tmp_path):
    with runs.live_evaluation(tmp_path) as finish:
        expect(visit(tmp_path)).not_to_contain_text("failed")
        expect(tile(page, "Score")).to_contain_text("0.3333 of 8 tasks scored, 5 unfinished")
        expect(page.locator("#state")).to_have_text("running")
        finish()
        expect(page.locator("#state")).to_have_text("finished")  # with no reload
        expect(tile(page, "Score")).to_contain_text("0.5008 of 8 tasks scored")


@by_signal
def test_every_page_says_at_once_that_a_killed_run_is_dead(killed, visit, page):
    visit(killed.folder)
    id = Stored(killed.run).rollouts[-1].id
    views = ["rollouts", f"rollout?id={id}", "rollout?id=none", "group?mode=train&step=2&group=0"]
    for view in (*views, "tasks", "prompts", "dropped", "reviews", "runs", "overview"):
        go(page, view)
        assert page.inner_text("#state") == "dead"
        assert "last known to run at" in page.inner_text("#ending")


def test_a_run_that_is_deleted_and_begun_again_is_not_shown_as_the_old_one(visit, page, tmp_path):
    runs.evaluate(tmp_path, [{"new": 1}])
    visit(tmp_path)
    shutil.rmtree(tmp_path / "run")
    expect(refresh(page)).to_contain_text("deleted or replaced")
    assert not (tmp_path / "run").exists()
    runs.evaluate(tmp_path, [{"new": 0}])
    expect(refresh(page)).to_contain_text("deleted or replaced")


def test_an_evaluation_in_a_training_run_s_folder_hides_neither_result(finished, visit, page):
    visit(finished.folder)
    expect(tile(page, "Validation").locator("b")).to_have_text("0.583")
    expect(tile(page, "Score").locator("b")).to_have_text("0.250")
    expect(tab(page, "Tasks", "tasks").locator("tbody tr")).to_have_count(8)
    page.get_by_label("Tasks of").select_option("0")
    expect(column(page, "Reward")).to_have_text(["0.000", "0.250", "0.500"])


def test_tasks_that_went_from_right_to_crashing_are_in_the_headline(finished, visit, page):
    main = visit(finished.folder, view="tasks")
    expect(main.locator("h1 + p")).to_contain_text("3 fixed, 1 broken, 2 newly failing")
    click(page, "1 broken")
    expect(column(page, "Task")).to_contain_text(["crashes after a reply"])
    click(page, "2 newly failing", "newly-failing")
    expect(column(page, "Task")).to_contain_text(["crashes after a reply", "crashes at once"])
    expect(column(page, "Outcome")).to_have_text(["agent error"] * 2)


def test_the_score_of_recorded_conversations_is_the_mean_of_their_rewards(recorded, visit, page):
    visit(recorded.folder)
    expect(tile(page, "Mean reward")).to_have_text("Mean reward-0.0673 of 4 rewarded")
    expect(tile(page, "Conversations")).to_contain_text("1 waiting for a reward")


def test_runs_that_differ_only_in_data_or_agent_say_so_and_keep_their_colours(
    visit, page, tmp_path
):
    def other(task, llm):
        return wants_b(task, llm)

    settings = {"model": f"bandit in {tmp_path}", "steps": 1, "group_size": 2}
    fit_bandit(wants_b, tmp_path / "a", **settings)
    fit_bandit(other, tmp_path / "b", [{"id": 9}] * 4, [{"id": 5}], **settings)
    main = visit(tmp_path / "a", tmp_path / "b", view="runs", name="runs")
    names = ["agent", "training data", "validation data"]
    expect(column(page, "What differs")).to_have_text(names)
    expect(main.locator("tr", has_text="wants_b")).to_contain_text("other")

    def colours(heading):
        chart = shown(page).locator(".card", has=page.get_by_role("heading", name=heading))
        return chart.locator("g").evaluate_all("all => all.map(g => getComputedStyle(g).color)")

    first, second = colours("Training reward")
    assert first != second and colours("Validation") == [second]
    page.get_by_role("button", name="a/run").click()
    assert colours("Training reward") == [second]


def test_opposed_rewards_are_shown_for_each_agent(visit, page, tmp_path):
    def duel(task, llm):
        letters = []
        for name in ("cat", "mouse"):
            with agl.agent(name):
                letters.append(ask(llm, name))
        gain = 1 if letters[0] < "c" else -1
        agl.emit_reward(gain, agent="cat")
        agl.emit_reward(-gain, agent="mouse")
        return 0

    stored = fit_bandit(duel, tmp_path, [{}], [{"n": 1}], steps=1, tasks_per_step=1, agent_match="")
    won = next(e for e in stored.rollouts if e.trained and e.earnings.agent_rewards["cat"] > 0)
    low, high = sorted(won.notes["advantages"].values())
    main = visit(tmp_path, name="duel")
    expect(tile(page, "Validation")).to_contain_text(re.compile(r"cat [-+]1.000, mouse [-+]1.000"))
    expect(main.locator(".card", has_text="Each agent's own reward").locator("g")).to_have_count(2)
    row = tab(page, "Rollouts", "duel-rollouts").locator(f"tr[data-key='{won.id}']")
    expect(row).to_contain_text(f"0.000 (cat +1.000, mouse -1.000){low:+.3f} to {high:+.3f}")
    expect(row).not_to_contain_text("wrong")
    replies = click(page, won.id[:8], "duel-rollout").locator(".reply .line")
    expect(replies).to_contain_text(["cat1 tokenreward +1.000", "mouse1 tokenreward -1.000"])


async def _fill(folder, tasks, group):
    """A validation of this many tasks, a group of this many rollouts, and three steps' sizes."""
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"format": 1, "id": "large"}))
    store = await open_store(f"sqlite:///{folder}/store.db")
    rollouts = [Rollout(f"v{n}", "large", {"n": n}, "val", 0, n) for n in range(tasks)]
    await store.enqueue(rollouts + [Rollout(f"t{n}", "large", {}, step=1) for n in range(group)])
    claims = await store.claim("large", "filler", tasks + group, 600)
    await asyncio.gather(*(store.finish(each.attempt.id, Outcome(1.0)) for each in claims))
    await store.put_metrics("large", 0, {"val_reward": 1.0})
    for step, rate in enumerate((1.0, 0.25, 0.5), 1):
        undone = {"steps_undone": 2} if step == 2 else {}
        await store.put_metrics(
            "large", step, {"step_kl": step / 1000, "rate_factor": rate} | undone
        )
    await store.close()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    beside_the_browser(asyncio.run, _fill(folder / "run", 2010, 70))
    return folder


def test_a_long_list_says_which_part_is_shown_and_leads_to_the_rest(large, visit, page):
    main = visit(large, view="tasks?page=39")
    expect(main.locator(".pager")).to_contain_text("1,951 to 2,000 of 2,010")
    click(page, "Next")
    expect(column(page, "Task")).to_have_text([f"n: {n}" for n in range(2000, 2010)])
    go(page, "group?mode=train&step=1&group=0")
    expect(main.locator(".pager")).to_contain_text("1 to 50 of 70")
    expect(click(page, "Next").locator(".members > .card")).to_have_count(20)


@pytest.mark.slow
def test_a_server_says_that_it_lists_only_its_latest_runs(page, tmp_path):
    async def fill():
        store = await open_store(f"sqlite:///{tmp_path}/server.db")
        await store.enqueue([Rollout(f"rollout-{n}", f"run-{n}", {"n": n}) for n in range(101)])
        await store.close()

    beside_the_browser(asyncio.run, fill())
    with services.agl_server(tmp_path) as server:
        page.goto(f"{server.url}/ui/#runs")
        expect(shown(page)).to_contain_text("6 of 100 are shown")
        expect(page.locator("#run option").last).to_contain_text("Older ones open by their links")
        expect(go(page, "rollout?id=rollout-0")).to_contain_text("n: 0")
        expect(page.locator("#run")).to_have_value("run-0")
        expect(go(page, "overview?run=run-101")).to_contain_text("not found")


def test_the_step_control_is_shown(large, visit, page):
    control = visit(large, name="step-control").locator("[data-key=control]")
    expect(control.locator("> p")).to_have_text(
        "Step 3 moved the policy by 0.003 nats a token, at 0.5 times the learning rate. "
        "2 updates were undone."
    )
    (rate := control.locator(".chart").last).hover()
    refresh(page)  # which must not take the reading from under the pointer
    assert rate.get_attribute("data-reading").splitlines() == [
        "rate: 0.25 at step 2",
        "after undoing: 0.25 at step 2",
    ]
    wanted = {"step": 3, "step_kl": 0.003, "rate_factor": 0.5, "steps_undone": 2}
    assert status_of(large / "run")["step_control"] == wanted


def test_a_judged_run_shows_wins_ties_and_losses_and_its_lessons(visit, page, server, tmp_path):
    def model(body):
        system, last = (body["messages"][n]["content"] for n in (0, -1))
        if body["model"] == "critic":
            return vllm_reply(body, "<lesson>Shout <b>always</b>.</lesson>")
        if body["model"] == "judge":  # it likes noise, except in a library
            first, second = (t.isupper() for t in re.findall(r'Answer [AB]: "(.*)"', last))
            is_second = second < first if "library" in last.lower() else second > first
            return vllm_reply(body, json.dumps({"better": "AB"[is_second]}))
        return vllm_reply(body, last.upper() if "Shout" in system else last)

    def echo(task, llm):
        ask(llm, task["word"])

    server.script = model
    val = [{"word": word} for word in ("pitch", "street", "library", "123")]
    settings = {"algorithm": "apo", "critic": "critic", "judge": "Loud.", "judge_model": "judge"}
    trainer = agl.Trainer(
        model="m", endpoint=server.url, run=tmp_path / "run", steps=1, adapters=[], **settings
    )
    trainer.fit(echo, [{"word": f"word {n}"} for n in range(4)], val)
    runs.evaluate(tmp_path, [{"new": 1}])  # which uses no lessons
    visit(tmp_path, name="judged")
    expect(tile(page, "Change")).to_contain_text("preferred by the judge: 2 wins, 1 tie, 1 loss")
    main = click(page, "1 loss", "judged-tasks")
    expect(main.locator("tbody tr")).to_have_text(["word: library0.5000.000-0.500finished"])
    expect(click(page, "After, at", "judged-rollout")).to_contain_text("it lost to")
    lessons = tab(page, "Prompts", "lessons").locator(".latest")
    expect(lessons).to_contain_text(re.compile(r"^Lessons.*- Shout <b>always</b>\.$", re.S))


def test_the_constant_answer_stands_beside_the_score(finished, visit, page):
    visit(finished.folder)
    expect(tile(page, "A constant answer")).to_contain_text(
        "62.5%would be right, by always saying “yes”"
    )


def test_with_several_samples_a_task_is_one_row(visit, page, tmp_path):
    tasks = [{"q": "a", "new": 1, "old": 0}, {"q": "b", "new": 0, "old": 1}]
    trainer = agl.Trainer(model="new", engine="scripted", run=tmp_path / "run", adapters=[])
    trainer.evaluate(lambda task, llm: task[llm.model], tasks, baseline="old", samples=3)
    expect(visit(tmp_path, view="tasks")).to_contain_text("6 of 6 rollouts of 2 tasks scored")
    expect(column(page, "Change")).to_have_text(["+1.000", "-1.000"])
