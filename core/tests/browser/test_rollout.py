"""A rollout's page shows all of each call."""

import pytest
from harness import ModelServer, evaluate, post, say, vllm_reply
from playwright.sync_api import expect

import agl

from .pages import column, tab

HEBREW, LARGE = "מה מזג האוויר?", 12345678901234567891
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's, in a city."}},
    {"type": "function", "function": {"name": "clock"}},
]


def _call(id, city):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": city}}


def _model(body):
    """As a hosted API answers: with no token ids."""
    last = body["messages"][-1]
    if len(last["content"]) > 10_000:
        return 400, {"error": {"message": "This model's maximum context length is 99 tokens."}}
    calls = [_call("1", '"Oslo"'), _call("2", '"Lima"')] if len(body["messages"]) == 1 else None
    reply = vllm_reply(body, "", calls)
    for choice in reply["choices"]:
        del choice["token_ids"]
        if last["role"] == "tool":
            choice["message"]["content"] = ("Pack a coat.", "Pack a hat.")[choice["index"]]
        elif not calls:
            choice["message"]["refusal"] = "I will not."
            choice["logprobs"]["content"] *= 600
    return reply


def _agent(task, llm):
    def turn(*new, **fields):
        history.extend(new)
        reply = post(llm, {"messages": history, **fields})[1]
        history.extend(each["message"] for each in reply.get("choices", ())[:1])

    history, parts = [], [{"type": "text", "text": text} for text in (task["q"], "Be brief.")]
    turn(*say(parts), tools=TOOLS)
    agl.emit_reward(0.25, feedback="It asked about both.")
    results = (("2", "warm"), ("1", "cold"))
    turn(
        *({"role": "tool", "tool_call_id": id, "content": t} for id, t in results), tools=TOOLS, n=2
    )
    agl.emit_reward(-0.5)
    turn(*say("Now something else."))
    agl.emit_object({"order": task["order"]})
    turn(*say(f"It begins. {'x' * 50_000} It ends."))
    turn()
    return 1


@pytest.fixture(scope="module")
def talked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("talked")
    with ModelServer() as server:
        server.script = _model
        stored = evaluate(_agent, server, folder, [{"q": HEBREW, "order": LARGE}], adapters=[])
    return folder, f"rollout?id={stored.rollouts[0].id}"


def test_it_shows_tools_results_choices_refusals_rewards_and_a_prompt_too_long(talked, visit):
    main = visit(talked[0], view=talked[1], name="whole-call")
    user, calls, warm, cold, first, second, _, refusal, long, refused = main.locator(
        ".message"
    ).all()
    assert user.locator("pre").inner_text() == f"{HEBREW}\nBe brief."
    expect(main.locator(".offered")).to_contain_text(
        ["2 tools offered: weather, clock", "No tools"]
    )
    main.get_by_text("2 tools offered").click()
    expect(main.get_by_text("Today's, in a city.")).to_be_visible()
    expect(calls.locator("pre")).to_have_text(['weather("Oslo")', 'weather("Lima")'])
    expect(calls).to_contain_text("reward +0.250")
    expect(warm).to_have_text('toolanswers weather("Lima")warm')
    expect(cold).to_have_text('toolanswers weather("Oslo")cold')
    expect(first).to_have_text("assistantchoice 1 of 2reward -0.500Pack a coat.")
    expect(second).to_have_text("assistantchoice 2 of 2Pack a hat.")
    expect(refusal).to_contain_text("refusalI will not.and 88 more")
    text = long.locator("pre").inner_text()
    assert text.startswith("It begins.") and text.endswith("It ends.")
    assert "[46,020 characters are left out]" in text
    expect(refused).to_contain_text(
        "context length exceeded2 timesits prompt also held 7 earlier messages"
    )
    expect(main.locator("[data-key=reward]")).to_contain_text("It asked about both.")


def test_right_to_left_text_runs_from_the_right(talked, visit, page):
    main = visit(talked[0], view=talked[1])
    expect(main.locator(".message pre").first).to_have_css("direction", "rtl")
    expect(main.locator(".message pre").last).to_have_css("direction", "ltr")
    expect(tab(page, "Rollouts").get_by_text(HEBREW)).to_have_css("direction", "rtl")


def test_large_integers_keep_their_digits(talked, visit, page):
    main = visit(talked[0], view=talked[1])
    expect(main.locator("pre", has_text=f'"order": {LARGE}')).to_have_count(2)  # task and span
    tab(page, "Rollouts")
    expect(column(page, "Task")).to_contain_text(f"order: {LARGE}")
