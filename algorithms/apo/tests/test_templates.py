"""Whatever a model writes, a template keeps its placeholders and still formats."""

import pytest

from agl.plugin import Rollout, Span, Trajectory
from agl_algorithm_apo._race import Candidate, race, ranked
from agl_algorithm_apo._templates import filled_frame, rewritten, with_examples
from agl_algorithm_apo._traces import transcript

TEMPLATE = 'Reply as {{"a": 1}}.\nQ: {q!r} in {n:03d} words\nA:'


@pytest.mark.parametrize(
    ("text", "formatted"),
    [
        ('Use {"b": 2} for {q!r}, {n:03d} }{', "Use {\"b\": 2} for 'x', 007 }{"),
        ("Be brief {q.__class__} {0}.", "Be brief {q.__class__} {0}.\n\nQ: 'x' in 007 words\nA:"),
        ("Only {q!r}", None),
        ("  ", None),
    ],
)
def test_a_rewrite_keeps_every_placeholder_and_gains_none(text, formatted):
    template = rewritten(text, TEMPLATE)
    assert (template and template.format(q="x", n=7)) == formatted


def test_an_example_is_the_frame_as_it_was_filled_and_stays_text():
    message = f"Before. {TEMPLATE.format(q='{x}', n=1)} After."
    asked = filled_frame(TEMPLATE, message)
    longer = with_examples(TEMPLATE, [(asked, "{y}")])
    wanted = "Reply as {\"a\": 1}.\n\nQ: '{x}' in 001 words\nA: {y}\n\nQ: 'z' in 002 words\nA:"
    assert longer.format(q="z", n=2) == wanted
    assert filled_frame(longer, wanted) == "Q: 'z' in 002 words\nA:"
    assert filled_frame(TEMPLATE, "Something else") is None


async def test_a_race_spends_little_on_poor_candidates():
    async def try_on(candidate, size):
        candidate.rewards += [candidate.templates["worth"]] * (size - len(candidate.rewards))

    challengers = [Candidate({"worth": worth}) for worth in (0.1, 0.6, 0.9, 0.7)]
    assert await race(challengers, Candidate({}, rewards=[0.5] * 64), 8, try_on) == [challengers[2]]
    assert [len(each.rewards) for each in challengers] == [8, 8, 64, 16]


def test_a_prompt_cannot_win_by_breaking_the_agent_on_hard_tasks():
    first, fragile = Candidate({}, rewards=[-1, -5]), Candidate({}, rewards=[-1, None])
    assert ranked([fragile, first])[0] is first


def test_a_text_part_with_no_text_reads_as_empty():
    result = {"role": "tool", "content": [{"type": "text", "text": None}]}
    said = {"messages": [result], "choices": [{"message": {"role": "assistant", "content": "ok"}}]}
    call = Span("", "", "", "model", 0, 0, attributes=said)
    assert transcript(Trajectory(Rollout("", "", {}), [], calls=[call])) == "tool: \nassistant: ok"
