"""The dashboard over the other stores, and over a real model in use."""

import openai
import pytest
import services
from harness import SMOL, Stored, fit_bandit, post, say, wants_b
from playwright.sync_api import expect

from . import runs
from .figures import assert_figures_agree
from .pages import click, column, search, shown, tab

pytestmark = pytest.mark.slow
stores = pytest.mark.parametrize("kind", ["postgresql", "mongodb"])


@stores
def test_a_run_in_a_database_reads_the_same_by_its_folder_and_by_a_server(
    kind, database, visit, page, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGL_STORE_PASSWORD", "pg@secret" if kind == "postgresql" else "")
    url = database(kind)[0]
    first = runs.train_with_failures(tmp_path, store=url).rollouts[0]
    runs.evaluate(
        tmp_path, [{"q": 'Zoë\'s 100% \\ "x"', "new": 1, "old": 0}, {"new": 0, "old": 0}], "old"
    )
    visit(tmp_path)
    assert_figures_agree(page, tmp_path / "run", "finished")
    with services.agl_server(tmp_path, url) as server:
        page.goto(f"{server.url}/ui/#overview?run={first.run}")
        shown(page)
        assert_figures_agree(page, tmp_path / "run", "finished")
        tab(page, "Rollouts")
        assert len(search(page, "ZOË's 100% \\ \"")) == 2 and search(page, first.id[:8]) == [
            first.id
        ]
        expect(click(page, first.id[:8]).locator(".message pre").first).to_have_text("fixed")
        tab(page, "Tasks")
        click(page, "2 newly failing")
        expect(column(page, "Task")).to_have_count(2)


@stores
def test_a_live_run_in_a_database_is_followed_and_reviewed(
    kind, database, visit, page, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGL_STORE_PASSWORD", "pg@secret" if kind == "postgresql" else "")
    url, live = database(kind)[0], tmp_path / "live"
    with runs.live_training(live, store=url):
        visit(live)
        assert_figures_agree(page, live / "run", "running")
    expect(page.locator("#state")).to_have_text("finished")

    rewards = [{"use": "agent"}, {"use": "human", "share": 0.5}]
    fit_bandit(wants_b, tmp_path, store=url, rewards=rewards)
    card = visit(tmp_path, view="reviews").locator(".review").first
    card.get_by_label("Score").fill("0,25")
    page.keyboard.press("Enter")
    expect(card).to_contain_text("scored 0.25")
    given = [each.earnings.human_scores for each in Stored(tmp_path / "run").rollouts]
    assert list(filter(None, given)) == [[0.25]]


def test_what_a_real_model_said_in_use_is_shown_and_found(visit, page, tmp_path):
    with runs.hosting(tmp_path, SMOL, "--set", "max_tokens=12") as llm:
        create = openai.OpenAI(base_url=llm.base_url, max_retries=0).chat.completions.create
        history = say("What is the capital of France?")
        first = create(model="m", messages=history)
        history += [first.choices[0].message, *say("And of Japan?")]
        chunks = list(create(model="m", messages=history, stream=True))
        streamed = "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)
        post(llm, {"id": chunks[0].id, "reward": 0.8}, path="/rewards")
        both = create(model="m", messages=say("Name a colour."), n=2, temperature=1, seed=0)
        with pytest.raises(openai.BadRequestError, match="context"):
            create(model="m", messages=say("Sum this up. " + "walrus " * 9000))

        visit(tmp_path, name="real-host")
        assert assert_figures_agree(page, tmp_path / "run", "running")["rollouts"]["running"] == 2
        tab(page, "Rollouts", "real-conversations")
        (id,) = search(page, "tokyo")  # only the model said it
        assert search(page, first.id) == search(page, chunks[0].id) == [id]
        replies = click(page, id[:8], "real-conversation").locator(".reply")
        expect(replies.locator("pre")).to_have_text([first.choices[0].message.content, streamed])
        expect(replies.first.locator(".tokens i")).to_have_count(first.usage.completion_tokens)

        tab(page, "Rollouts")
        main = click(page, search(page, both.id)[0][:8])
        expect(main.locator(".reply pre")).to_have_text([e.message.content for e in both.choices])
        tab(page, "Rollouts")
        click(page, search(page, "walrus")[0][:8], "real-too-long")
        expect(main.locator(".refused")).to_contain_text("8192")
    expect(page.locator("#state")).to_have_text("stopped")
