"""Searching and filtering, and signing in."""

from harness import Stored, post, say
from playwright.sync_api import expect

from . import runs
from .pages import click, column, found, refresh, search, shown, tab


def test_the_tasks_that_are_still_wrong_can_be_listed(finished, visit, page):
    visit(finished.folder)
    click(page, "3 still wrong", "still-wrong")
    names = ["half right", "crashes after a reply", "always wrong"]
    expect(column(page, "Task")).to_contain_text(names)
    expect(column(page, "Outcome")).to_have_text(["partly right", "agent error", "wrong"])


def test_a_wrong_answer_is_badged_wrong(evaluated_twice, visit, page):
    main = visit(evaluated_twice.folder, view="rollouts", name="eval-rollouts")
    expect(main).not_to_contain_text("succeeded")
    page.get_by_label("Answer").select_option("wrong")
    expect(column(page, "Reward")).to_have_text(["0.000"] * 12)
    expect(column(page, "Outcome")).to_have_text(["wrong"] * 12)
    column(page, "Rollout").first.get_by_role("link").click()
    expect(main.locator("[data-key=outcome] .badge")).to_have_text("wrong")


def test_the_reward_filter_goes_by_the_reward_shown(visit, page, tmp_path):
    with runs.live_evaluation(tmp_path, rewards=[{"use": "agent", "weight": 6}]) as finish:
        # The parts are added at the end, and until then what an agent returned is no reward.
        expect(visit(tmp_path)).to_contain_text("0 of 8 tasks scored, 8 unfinished")
        tab(page, "Rollouts")
        page.get_by_label("Reward to").fill("1")
        assert found(page) == 0
        finish()
    refresh(page)
    expect(column(page, "Reward")).to_have_text(["0.000"] * 4)
    page.get_by_label("Reward to").fill("")
    page.get_by_label("Reward from").fill("5,5")
    expect(column(page, "Reward")).to_have_text(["6.000"] * 4)


def test_a_rollout_is_found_by_its_id(finished, visit, page):
    id = Stored(finished.run).rollouts[20].id
    visit(finished.folder, view="rollouts")
    assert search(page, id) == search(page, f" {id[:8].upper()}") == [id]


def test_a_recorded_conversation_is_found_by_its_words_or_a_reply_s_id(recorded, visit, page):
    ids, reply = [each.id for each in Stored(recorded.run).rollouts], recorded.made[1]
    visit(recorded.folder, view="rollouts", name="conversations")
    expect(column(page, "First words").last).to_have_text("Where is my parcel?")
    assert search(page, "INVOICE to zoë") == search(page, reply["id"]) == [ids[1]]
    assert ids[1] in search(page, reply["choices"][0]["message"]["content"])
    assert search(page, "refund") == [ids[3]] and search(page, "assistant") == []


def test_a_conversation_that_goes_on_is_found_by_its_new_words(visit, page, tmp_path):
    with runs.hosting(tmp_path) as llm:
        post(llm, {"messages": say("Hello.")}, named := {"AGL-Conversation": "ticket 7"})
        visit(tmp_path, view="rollouts")
        assert search(page, "ticket 7") and not search(page, "giraffe")
        post(llm, {"messages": say("A giraffe!")}, named)
        expect(column(page, "First words")).to_have_text("ticket 7  ·  Hello.")


def test_a_reason_is_found_by_the_words_on_screen(finished, visit, page):
    failed = [each for each in Stored(finished.run).rollouts[::-1] if each.reason]
    visit(finished.folder, view="rollouts?dropped=agent+error")
    assert found(page) == sum(bool(each.dropped == "agent_error") for each in failed) > 0
    page.get_by_label("Reason dropped").select_option("")
    assert search(page, "Agent error") == [each.id for each in failed]
    search(page, "")
    page.get_by_label("Failure").select_option(label="agent error")
    assert found(page) == len(failed)


def test_a_new_tab_needs_no_token_until_someone_signs_out(page, tmp_path, monkeypatch, visit):
    runs.evaluate(tmp_path, [{"new": 1}])
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    visit(tmp_path).get_by_label("Token").fill("s3cret")
    page.get_by_role("button", name="Open").click()
    expect(page.locator("main")).to_contain_text("1 of 1 task scored")
    with page.context.new_page() as other:
        other.goto(page.url)
        expect(shown(other)).to_contain_text("1 of 1 task scored")
        other.get_by_role("button", name="Sign out").click()
        expect(other.get_by_label("Token")).to_be_visible()
    expect(refresh(page).get_by_label("Token")).to_be_visible()
    assert page.evaluate("JSON.stringify([localStorage, sessionStorage])") == "[{},{}]"
    expect(page.locator("nav a, #state *")).to_have_count(0)
