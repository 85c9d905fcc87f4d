"""A simulated user is frozen and never trained, and one that the policy plays is noticed."""

import pytest
from harness import ModelServer, ask, evaluate, fit_bandit, post, say, text_of, vllm_reply

import agl
from agl_environments import SimulatedUser


def talk(task, llm):
    user, heard = SimulatedUser(llm, "You want {a} refund.", max_turns=3), []
    said = user.reply()
    while said:
        heard.append(said)
        said = user.reply(ask(llm, said))
    agl.emit_object(heard)
    return float(len(heard))


def test_the_user_has_its_own_model_and_sampling_and_leaves_no_triplet(server, tmp_path):
    with ModelServer() as users:
        lines = {2: "A refund.", 4: "Order 7. [DONE]"}
        users.script = lambda body: vllm_reply(body, lines[len(body["messages"])])
        settings = {"user_model": "big", "user_endpoint": users.url, "val_temperature": 0.7}
        stored = evaluate(
            talk, server, tmp_path, adapters=[], max_calls=2, max_tokens=9, **settings
        )
    assert [text_of(each) for each in stored.triplets] == ["re: A refund.", "re: Order 7."]
    assert {(b["model"], b["temperature"], b["max_tokens"]) for b in users.bodies} == {
        ("big", 0, 256)
    }
    assert "You want {a} refund." in users.bodies[0]["messages"][0]["content"]
    assert users.bodies[1]["messages"][-1] == {"role": "user", "content": "re: A refund."}


def test_a_user_that_never_ends_leaves_after_its_turns(server, tmp_path):
    assert evaluate(talk, server, tmp_path, adapters=[]).result.mean_reward == 3


def test_a_user_model_that_cannot_load_stops_the_run(server, tmp_path):
    with pytest.raises(agl.UsageError, match=r"simulated user's model.*unknown engine"):
        evaluate(talk, server, tmp_path, adapters=[], user_engine="nothing")


def test_a_bare_client_that_sends_no_name_is_not_taken_for_the_user(server, tmp_path):
    solve = agl.agent("simulated-user")(lambda task, llm: float(bool(ask(llm, "Hello"))))
    with pytest.raises(agl.UsageError, match="send the header"):
        evaluate(solve, server, tmp_path, adapters=[])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "copies"), [({}, 1), ({"policies": ["support"]}, 1), ({"lora": False}, 2)], ids=str
)
def test_the_user_stays_the_same_while_the_policy_learns(own, copies, tiny, tmp_path):
    seen = {"simulated-user": set(), "support": set()}

    def solve(task, llm):
        for name, logprobs in seen.items():
            body = {"messages": say("Hi"), "max_tokens": 1, "logprobs": True, "temperature": 0}
            choice = post(llm, body, {"AGL-Agent": name})[1]["choices"][0]
            if task["held_out"] or name != "support":
                logprobs.add(round(choice["logprobs"]["content"][0]["logprob"], 3))
        return sum(choice["message"]["content"].encode()) / 255

    settings = {"steps": 2, "tasks_per_step": 1, "learning_rate": 0.05, "adapters": []}
    data = [{"held_out": False}], [{"held_out": True}]
    agl.Trainer(model=tiny, run=tmp_path / "run", **own, **settings).fit(solve, *data)
    assert (tmp_path / "run/run.log").read_text().count("Computing on") == copies
    agl.Trainer(model=tmp_path / "run", run=tmp_path / "further", **settings).fit(solve, *data)
    agl.Trainer(model=tmp_path / "run", adapters=[]).evaluate(
        solve, [{"held_out": True}], baseline=tiny
    )
    assert len(seen["support"]) > 1 and len(seen["simulated-user"]) == 1


def conversation(customer, agent):
    """Two sides, each with its own history, that call under these names."""

    def solve(task, llm):
        sides = [
            (customer, say("Be a customer.")),
            (agent, [{"role": "system", "content": "Help"}]),
        ]
        for turn in range(4):
            (name, own), (_, other) = sides[turn % 2], sides[1 - turn % 2]
            message = post(llm, {"messages": own}, {"AGL-Agent": name})[1]["choices"][0]["message"]
            own.append({"role": "assistant", "content": message["content"]})
            other += say(message["content"])
        return float(message["content"] == "b")

    return solve


def graph(task, llm):
    messages = say("Write.")
    for node in ("write", "rewrite"):
        message = post(llm, {"messages": messages}, {"AGL-Agent": node})[1]["choices"][0]["message"]
        messages += [{"role": "assistant", "content": message["content"]}, *say("Again.")]
    return float(message["content"] == "b")


SHORT = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "refill": 1}


@pytest.mark.parametrize("agent", ["", "support"])
def test_an_unnamed_customer_stops_training(agent, tmp_path):
    with pytest.raises(agl.UsageError, match=r"trained on both sides.*simulated-user"):
        fit_bandit(conversation("", agent), tmp_path, **SHORT)


@pytest.mark.parametrize(
    ("solve", "match", "warns"),
    [
        (conversation("customer", "support"), None, True),
        (conversation("", "support"), "support", False),
        (conversation("", ""), "", False),
        (conversation("simulated-user", ""), None, False),
        (lambda task, llm: float(ask(llm, ask(llm, ask(llm, ask(llm, "Go")))) == "b"), None, False),
        (graph, None, False),
    ],
    ids=["both named", "one chosen", "all chosen", "simulated", "a pipeline", "one graph"],
)
def test_other_speakers_train_only_if_chosen_or_announced(solve, match, warns, tmp_path):
    fit_bandit(solve, tmp_path, agent_match=match, **SHORT)
    assert ("more than one speaker" in (tmp_path / "run/run.log").read_text()) == warns
