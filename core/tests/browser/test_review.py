"""People give scores."""

import types

import pytest
from harness import Stored, fit_bandit, post, wants_b
from playwright.sync_api import expect

import agl

from . import runs
from .pages import click, column, refresh

_ALL_BY_PEOPLE = [{"use": "agent"}, {"use": "human", "share": 1.0}]


def train(folder, steps):
    settings = {"rewards": _ALL_BY_PEOPLE, "group_size": 4, "tasks_per_step": 5}
    return fit_bandit(wants_b, folder, [{"id": n} for n in range(5)], steps=steps, **settings)


@pytest.fixture
def held(tmp_path):
    """Twenty rollouts that wait for a score, in the order of their cards."""
    with pytest.raises(agl.AGLError, match="Score the waiting rollouts"):
        train(tmp_path, steps=1)
    return sorted(Stored(tmp_path / "run").rollouts, key=lambda each: (each.group, each.id))


def give(card, score):
    card.get_by_label("Score").fill(score)
    card.get_by_role("button").click()


def score_elsewhere(page, rollout, score):
    api = types.SimpleNamespace(base_url=page.url.partition("/ui/")[0], api_key="")
    return post(api, {"rollout": rollout.id, "score": score}, path="/reviews")[1]


def scores(folder):
    found = Stored(folder / "run").rollouts
    return {each.id: each.earnings.human_scores for each in found if each.earnings.human_scores}


def test_a_score_with_a_decimal_comma_is_saved_as_it_was_meant(held, visit, page, tmp_path):
    card = visit(tmp_path, view="reviews").locator(".review").first
    for typed in ("1,5", "0.1.2", "good"):
        give(card, typed)
        expect(card).to_contain_text("Give a number from 0 to 1")
    card.get_by_label("Score").clear()
    card.get_by_label("Score").press_sequentially("0,1")
    page.keyboard.press("Enter")
    expect(card).to_contain_text("scored 0.1")
    assert scores(tmp_path) == {held[0].id: [0.1]}


def test_with_a_share_of_one_all_rollouts_wait_and_each_can_be_scored(held, visit, page, tmp_path):
    main = visit(tmp_path, view="reviews", name="review")
    expect(main).to_contain_text("20 waiting")
    expect(main).to_contain_text("16 of the 20 are shown")
    click(page, "List them all")
    expect(column(page, "Rollout")).to_have_count(20)
    give(click(page, held[-1].id[:8]), "1")
    expect(main).to_contain_text("A person scored it 1.")


def test_review_promises_training_only_while_the_run_trains(visit, page, tmp_path):
    with runs.live_training(tmp_path, rewards=[{"use": "agent"}, {"use": "human", "share": 0.5}]):
        expect(visit(tmp_path, view="reviews")).to_contain_text("A group trains once")
    expect(main := refresh(page)).to_contain_text("Scores are kept, and count only if you resume")
    expect(main).not_to_contain_text("A group trains")


def test_a_card_stays_while_one_types_in_it_though_its_group_trains(held, visit, page, tmp_path):
    card = visit(tmp_path, view="reviews").locator(f".review[data-key='{held[1].id}']")
    card.get_by_label("Score").press_sequentially("0.")
    for number, each in enumerate(held[:4]):
        score_elsewhere(page, each, number / 4)
    assert sum(each.trained for each in train(tmp_path, steps=2).rollouts) == 4
    refresh(page)
    page.keyboard.type("7")
    expect(card.get_by_label("Score")).to_have_value("0.7")
    expect(card).to_contain_text("closed: trained")
    expect(card.get_by_role("button")).to_be_disabled()


def test_a_score_is_shown_can_be_corrected_and_is_never_lost_unseen(held, visit, page, tmp_path):
    card = visit(tmp_path, view="reviews").locator(".review").first
    give(card, "0.5")
    expect(card).to_contain_text("scored 0.5")
    expect(page.locator("main")).to_contain_text("19 waiting, and 1 scored")
    page.route("**/api/reviews*", lambda route: route.abort())  # so that it misses the next score
    assert score_elsewhere(page, held[0], 0.9)["replaces"] == 0.5
    with page.expect_response("**/reviews") as answer:
        give(card, "0.1")
    assert answer.value.status == 409
    page.unroute("**/api/reviews*")
    expect(refresh(page).locator(".review").first).to_contain_text("has just scored it 0.9")
    expect(card.get_by_label("Score")).to_have_value("0.1")
    card.get_by_role("button", name="Correct").click()
    expect(card).to_contain_text("scored 0.1earlier: 0.5, 0.9")
