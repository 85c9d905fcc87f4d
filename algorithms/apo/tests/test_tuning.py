"""Prompt tuning and model selection, through the whole machinery, on a scripted model."""

import pytest
from harness import Stored, ask, picture, run_agl, showing, vllm_reply

import agl

TRAIN = [{"word": f"word{n}"} for n in range(18)]
VAL = [{"word": f"held{n}"} for n in range(4)]
PROMPT = agl.PromptTemplate("Repeat it.\nWord: {word}\nReply:")
SYSTEM = agl.PromptTemplate("You help.")
both = pytest.mark.parametrize("algorithm", ["apo", "gepa"])


def agent(task, llm, prompt=PROMPT):
    reply = ask(llm, prompt.format(**task))
    agl.emit_reward(0, feedback="It had to be in capitals.")
    return float(reply == task["word"].upper())


def script(server, advice, shouts=lambda text: "SHOUT" in text):
    """The critic gives its advice only if it was shown the feedback."""

    def model(body):
        text = "\n".join(message["content"] for message in body["messages"])
        if body["model"] == "critic":
            better = advice if "It had to be in capitals." in text else "Repeat it."
            return vllm_reply(
                body, f"<prompt>{better}</prompt>" if "<prompt>" in text else f"```\n{better}\n```"
            )
        word = text.rpartition("Word: ")[2].partition("\n")[0]
        return vllm_reply(body, word.upper() if shouts(text) else word)

    server.script = model


def fit(server, folder, function=agent, val=VAL, **settings):
    usual = {"algorithm": "apo", "model": "m", "critic": "critic", "steps": 2, "adapters": []}
    trainer = agl.Trainer(endpoint=server.url, run=folder / "run", **usual | settings)
    return trainer.fit(function, TRAIN, val)


@both
def test_the_critic_mends_the_prompt_from_feedback_and_never_sees_held_out_tasks(
    server, tmp_path, algorithm
):
    script(server, "SHOUT {it}.\nWord: {word}\nReply:")
    result = fit(server, tmp_path, algorithm=algorithm)
    assert (result.before.mean_reward, result.after.mean_reward) == (0, 1)
    assert result.prompts == {"prompt": "SHOUT {{it}}.\nWord: {word}\nReply:"}
    assert not any("held" in str(body) for body in server.bodies if body["model"] == "critic")

    trainer = agl.Trainer(model=tmp_path / "run", endpoint=server.url)
    compared = trainer.evaluate(agent, VAL, baseline="m")
    assert (compared.mean_reward, compared.baseline.mean_reward) == (1, 0)
    assert run_agl("export", tmp_path / "run", tmp_path / "out").returncode == 0
    assert (tmp_path / "out/prompt.prompt.txt").read_text() == result.prompts["prompt"]


def test_with_a_useless_critic_its_own_successes_become_examples(server, tmp_path):
    script(server, "Hm.", lambda text: "WORD" in text or text[-8] in "02468")
    result = fit(server, tmp_path)
    assert (result.before.mean_reward, result.after.mean_reward) == (0.5, 1)
    quoted = {
        task["word"] for task in TRAIN if f"Word: {task['word']}\n" in result.prompts["prompt"]
    }
    raced = {r.task["word"] for r in Stored(tmp_path / "run").rollouts if not r.step}
    assert quoted and not quoted & raced


@both
def test_a_worse_prompt_is_never_returned(server, tmp_path, algorithm):
    script(server, "Whisper.", lambda text: text.startswith("Repeat it.\nWord") and text[-8] > "1")
    assert fit(server, tmp_path, algorithm=algorithm).prompts == {"prompt": PROMPT.template}


def test_several_prompts_are_tuned_or_only_those_named(server, tmp_path):
    def two(task, llm, prompt=PROMPT, system=SYSTEM):
        return agent(task, llm, prompt) + ("SHOUT" in system.format())

    script(server, "SHOUT.")
    assert fit(server, tmp_path / "both", two, steps=4).after.mean_reward == 2
    assert fit(server, tmp_path / "one", two, prompts="system").prompts == {"system": "SHOUT."}
    with pytest.raises(agl.UsageError, match="no prompt 'sytem'; it has: prompt, system"):
        fit(server, tmp_path / "typo", two, prompts="sytem")


@both
def test_it_resumes_with_what_it_had_found(server, tmp_path, algorithm):
    script(server, "SHOUT.")
    first = fit(server, tmp_path, algorithm=algorithm, steps=1)
    script(server, "Whisper.")
    again = fit(server, tmp_path, algorithm=algorithm, steps=3)
    assert (again.step, again.prompts, again.after.mean_reward) == (3, first.prompts, 1)


def test_apo_stays_within_max_rollouts(server, tmp_path):
    script(server, "SHOUT.")
    result = fit(server, tmp_path, steps=50, max_rollouts=60)
    assert result.after.mean_reward == 1
    assert 40 < sum(r.mode == "train" for r in Stored(tmp_path / "run").rollouts) <= 60


@both
def test_a_critic_that_cannot_be_reached_stops_the_run(server, tmp_path, algorithm):
    server.script = lambda body: (404, {}) if body["model"] == "critic" else vllm_reply(body)
    with pytest.raises(agl.UsageError, match="answered 404"):
        fit(server, tmp_path, algorithm=algorithm)


def test_human_scores_are_refused_since_a_race_cannot_wait_for_them(server, tmp_path):
    with pytest.raises(agl.UsageError, match="apo cannot use human scores"):
        fit(server, tmp_path, rewards=[{"use": "agent"}, {"use": "human"}])


def test_selection_takes_the_cheapest_model_that_reaches_the_target(server, tmp_path):
    server.script = lambda body: vllm_reply(body, body["model"])

    def scored(task, llm):
        return {"large": 1.0, "medium": 0.8, "small": 0.3}[ask(llm, "Hi")]

    def select(target):
        prices = {"large": 10, "medium": 2, "small": 1}
        settings = {"model": "large", "models": "small,medium", "prices": prices, "target": target}
        trainer = agl.Trainer(
            algorithm="select", endpoint=server.url, run=tmp_path / "run", **settings
        )
        return trainer.fit(scored, TRAIN, VAL)

    with pytest.raises(agl.AGLError, match=r"no model reaches 2 \(large 1.000, small 0.300"):
        select(2)
    result = select(0.75)
    assert (result.model, result.before.mean_reward, result.after.mean_reward) == ("medium", 1, 0.8)


def test_the_critic_is_told_of_an_image_and_so_is_the_user(server, tmp_path):
    def looking(task, llm, prompt=PROMPT):
        return len(ask(llm, showing(picture(), prompt.format(**task)))) % 2

    server.script = lambda body: vllm_reply(body, "<prompt>Look. {word}</prompt>!")
    fit(server, tmp_path, looking, steps=1)
    asked = [str(body["messages"]) for body in server.bodies if body["model"] == "critic"]
    assert any("[an image]" in text for text in asked) and "base64" not in str(asked)
    assert "The agent sends images" in (tmp_path / "run/run.log").read_text()


@both
def test_a_rewrite_that_was_cut_off_is_not_adopted(server, tmp_path, algorithm):
    script(server, "SHOUT")
    whole = server.script

    def cut_off(body):
        reply = whole(body)
        reply["choices"][0]["finish_reason"] = "length" if body["model"] == "critic" else "stop"
        return reply

    server.script = cut_off
    assert fit(server, tmp_path, algorithm=algorithm).prompts == {"prompt": PROMPT.template}
    assert "raise critic_tokens" in (tmp_path / "run/run.log").read_text()


@both
def test_with_negative_rewards_the_prompt_that_crashes_less_wins(server, tmp_path, algorithm):
    def brittle(task, llm, prompt=PROMPT):
        if agent(task, llm, prompt) or task == TRAIN[0] or task in TRAIN[1::2]:
            return -1.0
        raise ValueError("It had to be in capitals.")

    script(server, "SHOUT")
    result = fit(server, tmp_path, brittle, algorithm=algorithm, steps=4)
    assert "SHOUT" in result.prompts["prompt"] and result.after.failed == 0 < result.before.failed
