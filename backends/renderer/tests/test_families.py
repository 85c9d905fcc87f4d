"""Each family of models, on its real chat template."""

import functools
import json
import random
import re
import subprocess
from pathlib import Path

import jinja2
import pytest
import transformers
from chat_templates import GRANITE, source, tokenizer_for
from harness import ROOT, say

from agl.plugin import ChatRequest, RequestError
from agl_engine_torch._model.grammar import Grammars
from agl_renderer import ChatFormat, Renderer

# What each template keeps of a reply in the next prompt: (after a call, after plain words).
# A thought goes once the user speaks again, and some templates drop an empty one at once.
KEEPS = {
    "qwen2_5": (True, True),
    "qwen3": (True, False),
    "qwen3_thinking_2507": (True, False),
    "qwen3_coder": (True, True),
    "qwen3_5_think": (True, False),
    "qwen3_5_nothink": (True, False),
    "llama3_1": (True, True),
    "llama3_2": (True, True),
    "gemma3": (True, True),
    "gemma4_v5": (True, False),
    "gemma4_v10": (False, False),
    "mistral-v3": (True, False),  # it moves the tools to the latest question
    "mistral-v11": (True, False),
    "mistral-v13": (True, True),
    "mistral_medium_3_5": (True, True),
    "gptoss": (True, False),
    "deepseek_r1_distill": (False, False),
    "glm4moe": (True, False),
    "glm4_7": (True, False),
    "granite": (True, True),
}
THINKERS = ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "gemma4_v5", "mistral_medium_3_5"]
THINKERS += ["gptoss", "deepseek_r1_distill", "glm4moe", "glm4_7"]
FALLBACK = ["gemma3", "deepseek_r1_distill"]
ONE_CALL = ["llama3_1", "llama3_2", "gptoss"]
each_family = pytest.mark.parametrize("name", KEEPS)
each_thinker = pytest.mark.parametrize("name", THINKERS)

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "code": {"type": "string", "description": "A postal code."},
    "days": {"type": "integer", "description": "How far ahead."},
    "exact": {"type": "boolean", "description": "Whether to round."},
    "hours": {"type": "array", "items": {"type": "number"}, "description": "When."},
    "unit": {"type": "string", "enum": ["C", "F"], "description": "Of temperature."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city", "days", "unit"]}
WEATHER = {"name": "get_weather", "description": "Looks it up.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = {"city": 'São "Paulo", a: {b}\n2', "code": "1234", "days": 3, "exact": True}
ARGUMENTS |= {"hours": [1, 2.5], "unit": "C"}
SYSTEM = {"role": "system", "content": "Be brief."}


@functools.cache
def family(name):
    tokenizer = tokenizer_for(name)
    return tokenizer, Renderer(tokenizer, [tokenizer.eos_token_id])


def assistant(name, *calls, words="", thought="I should look."):
    message = {"role": "assistant", "content": words}
    if calls:
        functions = [{"name": "get_weather", "arguments": json.dumps(each)} for each in calls]
        message["tool_calls"] = [
            {"id": f"call_{n}", "type": "function", "function": f} for n, f in enumerate(functions)
        ]
    return message | ({"reasoning_content": thought} if name in THINKERS else {})


def said(message):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(call["name"], json.loads(call["arguments"])) for call in calls]
    return message.get("reasoning_content"), (message["content"] or "").strip(), calls


def sampled(name, request, reply):
    """As if the model had sampled what its template writes. Returns all tokens, and the choice."""
    _, renderer = family(name)
    prompt_ids, ids = renderer.encode(request, reply)
    assert [token in renderer.end_ids for token in ids] == [False] * (len(ids) - 1) + [True]
    return prompt_ids + ids, renderer.parse(renderer.render(request), ids, [-1.0] * len(ids))


def read(name, text, request=None):
    tokenizer, renderer = family(name)
    prompt = renderer.render(request or ChatRequest(say("Rain?"), TOOLS))
    ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    return renderer.parse(prompt, ids, [])


def results(message):
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {n}."}
        for n, call in enumerate(message["tool_calls"])
    ]


@each_family
def test_a_call_that_the_template_wrote_parses_back_and_the_next_turn_continues(name):
    tokenizer, renderer = family(name)
    reply, asked = assistant(name, ARGUMENTS), say("Rain?")
    seen, choice = sampled(name, ChatRequest(asked, TOOLS), reply)
    assert (said(choice.message), choice.finish_reason) == (said(reply), "tool_calls")
    assert ("You can call these functions" in tokenizer.decode(seen)) == (name in FALLBACK)
    prompt = renderer.render(ChatRequest([*asked, choice.message, *results(choice.message)], TOOLS))
    assert (prompt.ids[: len(seen)] == seen) == KEEPS[name][0]
    assert tokenizer.decode(prompt.ids) == prompt.text
    assert "Result 0." in prompt.text


@each_family
def test_plain_words_parse_back_and_the_next_turn_is_what_the_template_shows(name):
    tokenizer, renderer = family(name)
    reply, asked = assistant(name, words="It will rain."), [SYSTEM, *say("Rain?")]
    seen, choice = sampled(name, ChatRequest(asked, TOOLS), reply)
    assert (said(choice.message), choice.finish_reason) == (said(reply), "stop")
    prompt = renderer.render(ChatRequest([*asked, choice.message, *say("Sure?")], TOOLS))
    assert (prompt.ids[: len(seen)] == seen) == KEEPS[name][1]
    assert tokenizer.decode(prompt.ids) == prompt.text


@each_family
def test_several_calls_and_words_beside_them_are_taken_back(name):
    _, renderer = family(name)
    reply = assistant(name, {"city": "Oslo"}, {"city": "Lima"}, words="Looking.")
    text = renderer.render(ChatRequest([*say("Rain?"), reply, *results(reply)], TOOLS)).text
    assert re.search(r"(?s)Oslo.*Result 0.*Result 1", text) and "Lima" in text
    reply["content"] = ""
    if name in ONE_CALL:
        with pytest.raises(RequestError, match="one at a time"):
            renderer.encode(ChatRequest(say("Rain?"), TOOLS), reply)
    else:
        _, choice = sampled(name, ChatRequest(say("Rain?"), TOOLS), reply)
        assert said(choice.message) == said(reply)


@each_family
def test_every_system_message_is_shown_in_its_place_and_a_tool_needs_only_a_name(name):
    rules = [{"role": "system", "content": f"Rule {n}."} for n in range(3)]
    messages = [*rules[:2], *say("Rain?"), assistant(name, words="No."), rules[2], *say("Sure?")]
    tools = [{"type": "function", "function": {"name": "now"}}]
    text = family(name)[1].render(ChatRequest(messages, tools)).text
    assert all(text.count(f"Rule {n}.") == 1 for n in range(3))
    assert text.index("No.") < text.index("Rule 2.") < text.index("Sure?")


@each_family
def test_a_call_that_is_cut_short_is_text(name):
    tokenizer, renderer = family(name)
    _, ids = renderer.encode(ChatRequest(say("Rain?"), TOOLS), assistant(name, ARGUMENTS))
    choice = read(name, tokenizer.decode(ids).partition("Paulo")[0])
    assert "tool_calls" not in choice.message and "get_weather" in choice.message["content"]
    assert choice.unparsed != name.startswith("llama")  # there a call has no mark


@each_thinker
def test_a_thought_holds_no_call_and_no_stop_string(name):
    tokenizer, renderer = family(name)
    request = ChatRequest(say("Rain?"), TOOLS, stop=["STOP", "\n\n"])
    draft = 'STOP\n\n<tool_call>\n{"name": "get_weather", "arguments": {}}\n</tool_call>'
    _, ids = renderer.encode(request, assistant(name, words="No. STOP More", thought=draft))
    prompt = renderer.render(request)
    end = next(n for n in range(1, len(ids)) if renderer.stopped(prompt, ids[:n]))
    assert tokenizer.decode(ids[:end]).endswith("No. STOP")
    assert renderer.length_until_stop(prompt, ids) == end
    choice = renderer.parse(prompt, ids[:end], [])
    assert (said(choice.message), choice.stop) == ((draft, "No.", []), "STOP")
    cut = renderer.parse(prompt, ids[: choice.thinking_tokens // 2], [])
    assert (cut.message["content"], cut.finish_reason) == ("", "length")


@each_family
def test_what_is_streamed_is_never_taken_back(name):
    _, renderer = family(name)
    request = ChatRequest(say("Rain?"), TOOLS, stop=["STOP"])
    words = "Será <b>1</b> STAR {}"
    replies = [assistant(name, words=f"{words} STOP x"), assistant(name, ARGUMENTS, words=words)]
    for reply in replies:
        prompt, (_, ids) = renderer.render(request), renderer.encode(request, reply)
        ids, stream_parser = (
            ids[: renderer.length_until_stop(prompt, ids)],
            renderer.stream_parser(prompt),
        )
        thought, streamed = map("".join, zip(*map(stream_parser.add, ids[:-1]), strict=True))
        whole = renderer.parse(prompt, ids, []).message
        assert thought == whole.get("reasoning_content", "")
        assert (whole["content"] or "").startswith(streamed)
        assert "tool_calls" in reply or streamed == words


def drawn(name, request, seed):
    """A reply of random tokens under the request's constraint. It leans towards ending."""
    tokenizer, renderer = family(name)
    prompt, draws, ids = renderer.render(request), random.Random(seed), []
    constraint = Grammars(tokenizer, len(tokenizer), renderer.end_ids).constraint(prompt.schema)
    texts = tokenizer.batch_decode([[id] for id in range(len(tokenizer))])
    while not ids or ids[-1] not in renderer.end_ids:
        allowed = (~constraint.forbidden()).nonzero().flatten().tolist()
        closing = [each for each in allowed if each > 255 or texts[each] in '"}],\n']
        letters = [each for each in allowed if texts[each].isalnum()]
        tokens = [draws.choice((draws.random() < 0.4 and closing) or letters or allowed)]
        if len(allowed) > 150 and re.search(r"<parameter=\w+>\n[^<]{5,}\Z", tokenizer.decode(ids)):
            tokens = tokenizer.encode("\n</parameter>\n")  # chance would never spell it
        for token in tokens:
            constraint.advance(token)
        ids += tokens
        assert len(ids) < 1000, tokenizer.decode(ids)
    return renderer.parse(prompt, ids, [])


@each_family
def test_a_forced_call_or_a_schema_comes_after_the_thought_and_always_parses(name):
    schema = {"type": "object", "properties": {"rain": {"type": "boolean"}}, "required": ["rain"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    thoughts = []
    for seed in range(6):
        forced = drawn(name, ChatRequest(say("Rain?"), TOOLS, "required"), seed).message
        ((called, arguments),) = said(forced)[2]
        assert called == "get_weather" and arguments.keys() <= PROPERTIES.keys()
        assert (type(arguments["city"]), type(arguments["days"])) == (str, int)
        assert arguments["unit"] in ("C", "F")
        formed = drawn(name, ChatRequest(say("Rain?"), response_format=wanted), seed).message
        assert json.loads(formed["content"]) in ({"rain": True}, {"rain": False})
        thoughts += [forced.get("reasoning_content"), formed.get("reasoning_content")]
    assert any(thoughts) == (name in THINKERS)


@pytest.fixture(scope="module")
def granite():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    return tokenizer, Grammars(tokenizer, len(tokenizer), [tokenizer.eos_token_id])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_the_grammar_allows_what_the_template_writes_in_a_real_vocabulary(name, granite):
    """Granite's has `<think>` and `<tool_call>` as tokens that are not special, as Qwen's does."""
    tokenizer, grammars = granite
    tokenizer.chat_template = source(name).replace("<|im_end|>", tokenizer.eos_token)
    renderer = Renderer(tokenizer, [tokenizer.eos_token_id])
    request = ChatRequest(say("Rain?"), TOOLS, "required")
    _, ids = renderer.encode(request, assistant(name, ARGUMENTS))
    constraint, forbidden = grammars.constraint(renderer.render(request).schema), []
    for id in ids:
        forbidden.append(constraint.forbidden())
        constraint.advance(id)
    assert [tokenizer.decode(id) for n, id in enumerate(ids) if forbidden[n][id]] == []


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think"])
def test_vllms_choice_and_regex_hold(name):
    for extra, pattern in (
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"structured_outputs": {"regex": r"\d/\d"}}, r"\d/\d"),
    ):
        content = drawn(name, ChatRequest(say("?"), extra=extra), 0).message["content"]
        assert re.fullmatch(pattern, content)


OSLO = [("get_weather", {"city": "Oslo"})]
HARMONY = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>"
LLAMA = '{"name": "get_weather", "parameters": {"city": "Oslo"}}'
# What models write, and their templates do not.
IN_THE_WILD = [
    (
        "granite",
        '<tool_call>\n{"name": "get_weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}'
        "\n</tool_call>",
        (None, "", OSLO),
    ),
    ("llama3_1", f"<|python_tag|>{LLAMA}", (None, "", OSLO)),
    ("llama3_2", f"{LLAMA}; {LLAMA}", (None, "", OSLO * 2)),
    ("gptoss", f"{HARMONY}final<|message|>Sunny.", ("Hmm.", "Sunny.", [])),
    (
        "gptoss",
        f"{HARMONY}commentary to=functions.get_weather <|constrain|>json<|message|>"
        '{"city":"Oslo"}',
        ("Hmm.", "", OSLO),
    ),
    ("mistral-v11", '[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}', (None, "", OSLO)),
    (
        "qwen3_coder",
        "Now.<tool_call><function=get_weather><parameter=city>Oslo</parameter>"
        "</function></tool_call>",
        (None, "Now.", OSLO),
    ),
]


@pytest.mark.parametrize(("name", "text", "meaning"), IN_THE_WILD)
def test_a_call_parses_as_real_models_write_it(name, text, meaning):
    assert said(read(name, text).message) == meaning


def test_deepseeks_own_calls_parse_though_its_template_lists_no_tools():
    tokenizer, _ = family("deepseek_r1_distill")
    reply = assistant("", {"city": "Oslo"}, {"city": "Oslo"}) | {"content": None}
    # transformers takes a null content out of a message, and this template needs one.
    whole = jinja2.Template(tokenizer.chat_template).render(messages=[reply])
    written = whole.rpartition("Assistant")[2][2:]
    choice = read("deepseek_r1_distill", "Hmm.</think>" + written.removesuffix(tokenizer.eos_token))
    assert said(choice.message) == ("Hmm.", "", OSLO * 2)


def test_llamas_call_continues_after_its_own_end_token():
    tokenizer, _ = family("llama3_1")
    ends = tokenizer.convert_tokens_to_ids(["<|eot_id|>", "<|eom_id|>"])
    renderer = Renderer(tokenizer, ends)
    prompt = renderer.render(ChatRequest(say("Rain?"), TOOLS))
    ids = tokenizer.encode(f"<|python_tag|>{LLAMA}<|eom_id|>", add_special_tokens=False)
    reply = renderer.parse(prompt, ids, []).message
    later = renderer.render(ChatRequest([*say("Rain?"), reply, *results(reply)], TOOLS)).ids
    assert tokenizer.decode(later).startswith(tokenizer.decode(prompt.ids + ids) + "<|start_header")


@pytest.mark.parametrize(
    ("name", "extra", "shown"),
    [
        ("qwen3", {"chat_template_kwargs": {"enable_thinking": False}}, "<think>\n\n</think>"),
        ("glm4moe", {"reasoning_effort": "none"}, "/nothink"),
        ("gptoss", {"reasoning_effort": "high"}, "Reasoning: high"),
        ("gemma4_v10", {"reasoning_effort": "low"}, "<|think|>"),
    ],
)
def test_the_thinking_switches_reach_the_template(name, extra, shown):
    _, renderer = family(name)
    assert shown not in renderer.render(ChatRequest(say("?"))).text
    prompt = renderer.render(ChatRequest(say("?"), extra=extra))
    assert shown in prompt.text and renderer.ignored(prompt) == []
    assert prompt.may_think == (name in ("gptoss", "gemma4_v10"))


def test_a_field_that_has_no_effect_is_named_or_refused():
    _, renderer = family("qwen2_5")
    extra = {"reasoning_effort": "low", "chat_template_kwargs": {"depth": 1}, "min_tokens": 5}
    extra |= {"presence_penalty": 0, "logprobs": True, "add_generation_prompt": False}
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    request = ChatRequest(
        [{"role": "user", "content": "?", "audio": {"id": "a"}}], strict, extra=extra
    )
    assert sorted(renderer.ignored(renderer.render(request))) == [
        *("add_generation_prompt", "chat_template_kwargs.depth", "messages.audio", "min_tokens"),
        *("reasoning_effort", "tools.strict"),
    ]
    for extra, cause in (
        ({"continue_final_message": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "cannot set `chat_template`"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs"),
    ):
        with pytest.raises(RequestError, match=cause):
            renderer.render(ChatRequest(say("?"), extra=extra))


@pytest.mark.parametrize("name", [*FALLBACK, "gemma"])
def test_the_amended_template_alone_gives_the_prompt_that_was_trained(name):
    _, renderer = family(name)
    reply = assistant(name, ARGUMENTS, {"city": "Lima"})
    request = ChatRequest([SYSTEM, *say("Rain?"), reply, *results(reply)], TOOLS)
    exported = tokenizer_for(name)
    exported.chat_template = renderer.chat_template
    again = Renderer(exported, [exported.eos_token_id])
    assert again.chat_template == renderer.chat_template != source(name)
    assert again.render(request).ids == renderer.render(request).ids


ARROWS = ChatFormat(
    call="<<{name}|{arguments}>>", argument="({key}={value})", thinking=("{{", "}}")
)


def test_a_plugin_adds_a_family(monkeypatch):
    monkeypatch.setattr("agl_renderer._families.plugin_names", lambda kind: ["arrows"])
    monkeypatch.setattr("agl_renderer._families.load_plugin", lambda kind, name: ARROWS)
    tokenizer = tokenizer_for("qwen2_5")
    tokenizer.chat_template = (
        "{{ tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<<{{ c.function.name }}|"
        "{% for k, v in c.function.arguments.items() %}({{ k }}={{ v }}){% endfor %}>>{% endfor %}"
        "<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    renderer = Renderer(tokenizer, [tokenizer.eos_token_id])
    ids = tokenizer.encode("<<get_weather|(city=Oslo)(days=2)>><|im_end|>")
    choice = renderer.parse(renderer.render(ChatRequest(say("?"), TOOLS)), ids, [])
    assert said(choice.message)[2] == [("get_weather", {"city": "Oslo", "days": 2})]


# (its parser of calls, its parser of thoughts)
VLLM = {
    "qwen2_5": ("hermes", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen3_coder": ("qwen3_coder", None),
    "qwen3_5_think": ("qwen3_xml", "qwen3"),
    "llama3_1": ("llama3_json", None),
    "llama3_2": ("llama3_json", None),
    "gemma4_v5": ("gemma4", "gemma4"),
    "mistral-v3": ("mistral", None),
    "mistral-v13": ("mistral", None),
    "gptoss": ("openai", "openai_gptoss"),
    "deepseek_r1_distill": ("hermes", "deepseek_r1"),
    "glm4moe": ("glm45", "glm45"),
    "glm4_7": ("glm47", "glm47"),
    "granite": ("granite4", None),
}


@pytest.mark.apart
def test_vllms_parsers_read_the_same_texts_alike(tmp_path):
    cases = []
    for name, parsers in VLLM.items():
        tokenizer, renderer = family(name)
        tokenizer.save_pretrained(tmp_path / name)
        replies = [assistant(name, ARGUMENTS), assistant(name, words="It will rain.")]
        replies += [assistant(name, {"city": "Oslo"}, {"city": "Lima"})] * (name not in ONE_CALL)
        request = ChatRequest(say("Rain?"), TOOLS)
        texts = [tokenizer.decode(renderer.encode(request, each)[1][:-1]) for each in replies]
        texts += [text for where, text, _ in IN_THE_WILD if where == name]
        cases += [(name, *parsers, text) for text in texts]
    script = [ROOT / ".envs/vllm/bin/python", Path(__file__).parent / "vllm_parsers.py", tmp_path]
    done = subprocess.run(script, input=json.dumps([TOOLS, cases]), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    theirs = json.loads(done.stdout.splitlines()[-1])
    for (name, _, _, text), answer in zip(cases, theirs, strict=True):
        assert json.loads(json.dumps(said(read(name, text).message))) == answer, (name, text)
