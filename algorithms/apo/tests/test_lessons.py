"""Tuning an agent that has no template, by a reward or by a judge, on a scripted model."""

import asyncio
import itertools
import json
import random
import re
import types

import pytest
from harness import Stored, agl_in_thread, post, run_agl, say, vllm_reply

import agl
from agl.plugin import lessons
from agl_algorithm_apo import _lessons, _race

TRAIN = [{"word": f"word{n}"} for n in range(9)]
VAL = [{"word": f"held{n}"} for n in range(4)]
OWN = 'You repeat words. {{ jinja }} {"json": 1} {% if x %}'
both = pytest.mark.parametrize("algorithm", ["apo", pytest.param("gepa", marks=pytest.mark.slow)])


def repeat(llm, word, system=OWN, name=None):
    messages = [{"role": "system", "content": system}, *say(word)]
    _, reply = post(llm, {"messages": messages}, {"AGL-Agent": name} if name else {})
    return reply["choices"][0]["message"]["content"]


def marks(reply):
    return reply.isupper() + reply.endswith("!")


def agent(task, llm):
    return marks(repeat(llm, task["word"]))


def listed(*items):
    return "\n- ".join([lessons.HEADING, *items])


@pytest.fixture(autouse=True)
def _models(server):
    """The critic knows two good lessons, and gives a bad one when it has no other."""

    def model(body):
        system, last = (lessons.text_of(body["messages"][n]) for n in (0, -1))
        if body["model"] == "critic":
            new = [each for each in ("SHOUT {it}.", "Exclaim.", "Mumble.") if each not in last]
            return vllm_reply(body, f"Sure.\n<lesson>{(new or ['Hm.'])[0]}</lesson>")
        if body["model"] == "judge":
            first, second = map(marks, re.findall(r'Answer [AB]: "(.*)"', last))
            return vllm_reply(body, json.dumps({"better": "AB"[second > first]}))
        reply = (last.upper() if "SHOUT" in system else last) + "!" * ("Exclaim" in system)
        return vllm_reply(body, "mm" if "Mumble" in system else reply)

    server.script = model


def fit(server, folder, function=agent, **settings):
    usual = {"algorithm": "apo", "model": "m", "critic": "critic", "steps": 4, "adapters": []}
    trainer = agl.Trainer(endpoint=server.url, run=folder / "run", **usual | settings)
    return trainer.fit(function, TRAIN, VAL)


def client(url):
    return types.SimpleNamespace(base_url=f"{url}/v1", api_key="unused")


@both
def test_lessons_add_up_after_the_agents_own_words_and_go_wherever_the_run_does(
    server, tmp_path, algorithm
):
    fit(server, tmp_path, algorithm=algorithm, steps=1)
    result, text = fit(server, tmp_path, algorithm=algorithm), listed("SHOUT {it}.", "Exclaim.")
    assert (result.before.mean_reward, result.after.mean_reward) == (0, 2)
    assert (result.lessons, result.prompts) == ({"": text}, {})
    assert server.bodies[-1]["messages"][0]["content"] == f"{OWN}\n\n{text}"
    assert not any("held" in str(body) for body in server.bodies if body["model"] == "critic")

    compared = agl.Trainer(model=tmp_path / "run", endpoint=server.url, adapters=[]).evaluate(
        agent, VAL, baseline="m"
    )
    assert (compared.mean_reward, compared.baseline.mean_reward) == (2, 0)
    assert run_agl("export", tmp_path / "run", tmp_path / "out").returncode == 0
    assert {p.name: p.read_text() for p in tmp_path.glob("out/*")} == {"lessons.txt": f"{text}\n"}
    flags = ["--endpoint", server.url, "--model", "another"]
    with agl_in_thread("host", tmp_path / "run", *flags) as url:
        assert repeat(client(url), "new") == "NEW!" and server.bodies[-1]["model"] == "another"
        first = post(client(url), {"model": "m", "input": "one"}, path="/responses")[1]
        again = {"model": "m", "input": "two", "previous_response_id": first["id"]}
        assert post(client(url), again, path="/responses")[0] == 200
        assert [m["content"] for m in server.bodies[-1]["messages"]] == [text, "one", "ONE!", "two"]


@pytest.mark.slow
def test_each_named_agent_has_its_own_list_which_a_host_finds_without_the_name(server, tmp_path):
    def team(task, llm):
        loud = repeat(llm, task["word"], "You write.", "a/writer")
        return marks(loud) - marks(repeat(llm, task["word"], "You check.", "checker"))

    result = fit(server, tmp_path, team, steps=6)
    assert list(result.lessons) == ["a/writer"] and result.after.mean_reward == 2
    assert run_agl("export", tmp_path / "run", tmp_path / "out").returncode == 0
    assert [path.name for path in tmp_path.glob("out/*")] == ["lessons.a%2Fwriter.txt"]
    with agl_in_thread("host", tmp_path / "run", "--endpoint", server.url) as url:
        systems = ("You write.", "You check.", "You are new.")
        assert [repeat(client(url), "x", each) for each in systems] == ["X!", "x", "x"]
        assert repeat(client(url), "x", "You are new.", "a/writer") == "X!"

    server.bodies.clear()
    assert fit(server, tmp_path / "other", team, agent_match="checker", steps=1).lessons == {}
    systems = {body["messages"][0]["content"] for body in server.bodies if body["model"] == "m"}
    assert systems == {"You write.", "You check.", f"You check.\n\n{listed('SHOUT {it}.')}"}


@both
def test_with_a_judge_alone_each_candidate_must_beat_the_incumbent(server, tmp_path, algorithm):
    def unscored(task, llm):
        return repeat(llm, task["word"])

    judged = {"judge": "Loud and lively.", "judge_model": "judge", "algorithm": algorithm}
    fit(server, tmp_path, unscored, steps=1, **judged)
    result = fit(server, tmp_path, unscored, **judged)
    # Against the first prompt, one lesson wins as often as two do.
    assert result.lessons == {"": listed("SHOUT {it}.", "Exclaim.")}
    assert (result.change.wins, result.change.ties, result.change.losses) == (4, 0, 0)
    seen = {m: [str(b) for b in server.bodies if b["model"] == m] for m in ("judge", "critic")}
    assert not any("SHOUT" in body for body in seen["judge"])
    assert all("Loud and lively." in body for body in seen["critic"])


def test_the_first_look_leaves_a_small_budget_enough_to_score_the_first_prompt(server, tmp_path):
    result = fit(server, tmp_path, race_tasks=2, max_rollouts=4)
    assert (result.step, result.lessons) == (0, {})


def _with_a_useless_critic(server):
    usual = server.script
    server.script = lambda b: vllm_reply(b, "Mumble.") if b["model"] == "critic" else usual(b)


def test_a_rule_that_the_feedback_repeats_becomes_a_lesson_without_the_answers(server, tmp_path):
    def explained(task, llm):
        agl.emit_reward(0, feedback=f"It was {task['word']}. SHOUT it.")
        return agent(task, llm)

    _with_a_useless_critic(server)
    result = fit(server, tmp_path, explained, steps=1)
    assert (result.lessons, result.after.mean_reward) == ({"": listed("SHOUT it.")}, 1)


@pytest.mark.parametrize(
    ("said", "rule"),
    [
        ("Expected: {}\r\n- Use 2 decimals, as in 1.50\r\n", "Use 2 decimals, as in 1.50"),
        ("答案是{}。只写城市名。", "只写城市名。"),
        ("It was {}.", None),
    ],
)
def test_a_rule_is_found_however_the_feedback_is_typed(said, rule):
    feedback = [[said.format(answer)] for answer in "aabcd"]
    assert _lessons.quoted("", None, feedback) == ([listed(rule)] if rule else [])


def test_an_answer_that_most_tasks_share_by_chance_stays_out_of_the_rule():
    feedback = [[f"It was {answer}. Be brief."] for answer in "aaaabc"]
    assert _lessons.quoted("", None, feedback) == [listed("Be brief.")]
    assert _lessons.quoted(listed("Be brief."), None, feedback) == []


def test_the_rubric_is_tried_as_one_lesson(server, tmp_path):
    _with_a_useless_critic(server)
    result = fit(server, tmp_path, judge="It does this:\n- SHOUT", judge_model="judge", steps=2)
    assert result.lessons == {"": listed("A good answer: It does this: - SHOUT")}
    assert result.change.wins == 4


@pytest.mark.parametrize(
    ("fixed", "broken", "leads"), [(4, 2, False), (8, 2, True), (1, 0, True), (0, 0, False)]
)
def test_a_lead_that_may_be_chance_does_not_replace_the_prompt(fixed, broken, leads):
    same = [0] * (32 - fixed - broken)
    old = _race.Candidate({"p": "old"}, rewards=[0] * fixed + [1] * broken + same)
    new = _race.Candidate({"p": "new"}, rewards=[1] * fixed + [0] * broken + same)
    assert _race.led(old, [new]) == ([new, old] if leads else [old, new])


def test_a_judge_that_always_prefers_the_first_reply_lets_no_lesson_in(server, tmp_path):
    usual = server.script
    server.script = lambda b: vllm_reply(b, "A") if b["model"] == "judge" else usual(b)
    result = fit(server, tmp_path, judge="Loud.", judge_model="judge", steps=2)
    assert (result.lessons, result.change.difference, result.change.ties) == ({}, 0, 4)
    assert any(each.notes["verdicts"] for each in Stored(tmp_path / "run").rollouts)
    assert run_agl("export", tmp_path / "run", tmp_path / "out").returncode == 2


def test_a_judge_tunes_a_template_and_never_reads_the_candidate(server, tmp_path):
    def prompted(task, llm, system=agl.PromptTemplate("Repeat.")):  # noqa: B008
        repeat(llm, task["word"], system.format())

    result = fit(server, tmp_path, prompted, judge="Loud.", judge_model="judge", steps=1)
    assert "SHOUT" in result.prompts["system"] and result.change.wins == 4
    assert not any("SHOUT" in str(body) for body in server.bodies if body["model"] == "judge")


@pytest.mark.parametrize(
    ("reply", "lesson"),
    [
        ("<lesson>Be brief.</lesson> That should help.", "Be brief."),
        ("Here is a lesson:\n\n- Be\n brief.\n- Be kind.", "Be brief."),
        ("Be brief. " + "And so on " * 50, "Be brief."),
        ("<lesson></lesson>", ""),
        ("on and " * 99, ""),
    ],
)
def test_a_lesson_is_one_short_line_whatever_the_critic_writes(reply, lesson):
    assert _lessons._lesson_in(reply) == lesson


def test_one_edit_changes_one_lesson_and_a_list_stays_short():
    numbers, text, sizes = itertools.count(), "", []

    async def ask(*question):
        return f"Lesson {next(numbers)}."

    for seed in range(40):
        new = asyncio.run(_lessons.edited(ask, "agl.lessons", text, [], random.Random(seed)))
        before, after = (set(_lessons._items(each)) for each in (text, new))
        assert len(after - before) == 1 >= len(before - after)
        text, sizes = new, [*sizes, len(after)]
    assert max(sizes) == 12 > sizes[11]
    assert set(_lessons._items(_lessons.dropped(text, random.Random(0)))) < after
