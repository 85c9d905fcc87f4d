"""From a run to production: `agl host`, exports, and a run's life."""

import asyncio
import contextlib
import json
import os
import stat
import types

import anthropic
import openai
import pytest
import services
from harness import AGL, BANDIT, Stored, agl_in_thread, fit_bandit, post, say, wants_b, write_jsonl

import agl
from agl._cli import main
from agl.plugin import ChatRequest, read_run
from agl_conformance._suites.bandit import journals
from agl_renderer import Chat

TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
SEEN = []


def ascii_share(task, llm):
    reply = openai.OpenAI().chat.completions.create(model="m", messages=say(task["q"]))
    SEEN.append(text := reply.choices[0].message.content)
    return sum(map(str.isascii, text)) / 6


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    settings = {"model": tiny, "engine": "torch", "max_tokens": 6, "learning_rate": 1e-2}
    fit_bandit(ascii_share, folder, [{"q": "a"}, {"q": "b"}], [{"q": "c"}], **settings)
    return types.SimpleNamespace(run=folder / "run", validated=SEEN[-1], first=SEEN[0])


@contextlib.contextmanager
def hosted(*arguments, token="any"):
    with agl_in_thread("host", *arguments) as url:
        yield agl.LLM(f"{url}/v1", token, "m")


@contextlib.contextmanager
def hosted_until_killed(folder, *arguments):
    command = [*AGL, "host", *arguments, "--port", port := services.free_port()]
    with services.Process(command, folder / "host.log", port) as host:
        yield agl.LLM(f"{host.url}/v1", "any", "m")


def client(llm):
    return openai.OpenAI(base_url=llm.base_url, api_key=llm.api_key, max_retries=0)


def test_a_hosted_run_answers_as_in_validation_on_each_api(trained, monkeypatch):
    monkeypatch.setenv("AGL_TOKEN", "s3cret")
    assert trained.validated != trained.first
    with hosted(trained.run, token="s3cret") as llm:
        create = client(llm).chat.completions.create
        assert create(model="m", messages=say("c")).choices[0].message.content == trained.validated
        first = client(llm).responses.create(model="m", input="c")
        assert first.output_text == trained.validated
        later = client(llm).responses.create(model="m", input="d", previous_response_id=first.id)
        assert later.usage.input_tokens > 2 * first.usage.input_tokens
        claude = anthropic.Anthropic(base_url=llm.base_url, api_key=llm.api_key)
        with claude.messages.stream(model="m", max_tokens=6, messages=say("c")) as stream:
            assert "".join(stream.text_stream) == trained.validated
        own = [create(model="m", messages=say("c"), temperature=1, max_tokens=20) for _ in range(2)]
        assert own[0].choices[0].message.content != own[1].choices[0].message.content
        assert max(each.usage.completion_tokens for each in own) > 6
        assert post(agl.LLM(llm.base_url, "wrong", "m"), {"messages": say("c")})[0] == 401
        assert post(llm, {"id": first.id, "reward": 1}, path="/rewards")[0] == 409


def test_use_is_recorded_rewarded_later_and_imitated(tmp_path):
    arguments = ["bandit", "--set", f"engine={BANDIT}", "--record", tmp_path / "use"]
    with hosted_until_killed(tmp_path, *arguments) as llm:
        create, conversations = client(llm).chat.completions.create, []
        for seed in range(12):
            first = create(model="m", messages=say("Pick."), seed=seed)
            history = [*say("Pick."), first.choices[0].message, *say("Again.")]
            conversations.append(create(model="m", messages=history, seed=seed))
        for _ in range(2):
            create(model="m", messages=say("?"), extra_headers={"AGL-Conversation": "ticket 7"})
    with hosted_until_killed(tmp_path, *arguments) as llm:  # after a kill

        def reward(**body):
            return post(llm, body, path="/rewards")[0]

        for last in conversations[1:]:
            assert reward(id=last.id, reward=float(last.choices[0].message.content == "c")) == 200
        assert [reward(conversation="ticket 7", reward=r) for r in (0, 0, 1)] == [200, 200, 409]
        assert [reward(id="none", reward=1), reward(id=last.id, reward="1")] == [404, 400]
    assert "vllm serve" in (tmp_path / "host.log").read_text()
    recorded = asyncio.run(read_run(tmp_path / "use"))
    assert [len(each.calls) for each in recorded] == [2] * 13
    assert [each.rollout.reward is None for each in recorded] == [True] + [False] * 12
    fit_bandit(wants_b, tmp_path, algorithm="sft", teacher=tmp_path / "use")
    assert {each.response_ids[0] for each in journals[f"bandit in {tmp_path}"].trained} == {2}
    with pytest.raises(agl.UsageError, match="what agl host recorded"):
        agl.Trainer(model="m", engine="scripted", run=tmp_path / "use").evaluate(wants_b, [{}])


def test_each_policy_is_a_model_name_and_tuned_prompts_can_be_fetched(tiny, tmp_path):
    with hosted(tiny, "--set", "policies=^writer$,critic", "--record", tmp_path / "use") as llm:
        assert [each.id for each in client(llm).models.list()] == ["^writer$", "critic", tiny]
        for model in ("^writer$", "writer", tiny):
            client(llm).responses.create(model=model, input="?", max_output_tokens=1)
        with pytest.raises(openai.NotFoundError, match=f"'writter'.*writer.*critic.*{tiny}"):
            client(llm).responses.create(model="writter", input="?", max_output_tokens=1)
    answered = [each.triplets[0].policy for each in asyncio.run(read_run(tmp_path / "use"))]
    assert answered == ["^writer$", "^writer$", None]

    template = agl.PromptTemplate("Task: {id}\nLetter:")
    stored = fit_bandit(
        lambda task, llm, prompt=template: wants_b(task, llm), tmp_path, algorithm="apo"
    )
    with hosted(tmp_path / "run") as llm:
        assert post(llm, None, path="/prompts")[1] == stored.result.prompts != {}


def test_exports_are_half_the_size_or_the_adapter_alone_with_a_card(trained, tiny, tmp_path):
    import peft
    import transformers

    for name, flags in {
        "whole": [],
        "half": ["--dtype", "bfloat16"],
        "lora": ["--adapter"],
    }.items():
        assert main(["export", f"{trained.run}@2", str(tmp_path / name), *flags]) == 0
    whole, half = (
        os.path.getsize(tmp_path / name / "model.safetensors") for name in ("whole", "half")
    )
    assert half / whole == pytest.approx(0.5, abs=0.02)
    os.umask(umask := os.umask(0))
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("*/*")} == {0o666 & ~umask}
    load = transformers.AutoModelForCausalLM.from_pretrained
    merged = peft.PeftModel.from_pretrained(load(tiny), tmp_path / "lora").merge_and_unload()
    for ours, theirs in zip(
        merged.parameters(), load(tmp_path / "whole").parameters(), strict=True
    ):
        assert (ours - theirs).abs().max() < 1e-6
    trained_on = Chat(tiny).renderer.render(ChatRequest(say("?"), TOOLS)).text
    for name in ("whole", "lora"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / name)
        shown = tokenizer.apply_chat_template(
            say("?"), TOOLS, add_generation_prompt=True, tokenize=False
        )
        assert shown == trained_on and "Adds." in shown
    card, score = (
        (tmp_path / "whole/README.md").read_text(),
        Stored(trained.run).metrics[2]["val_reward"],
    )
    assert f"| 2 | {score:.3f} |" in card and tiny not in card


AGENT = """
import openai
def solve(task):
    return float(openai.OpenAI().responses.create(model="m", input="?").output_text == "b")
"""


def test_a_run_resumes_by_its_folder_alone_and_names_its_checkpoints(tmp_path, monkeypatch, capsys):
    (project := tmp_path / "project").mkdir()
    (project / "long_lived.py").write_text(AGENT)
    for name in ("train", "val", "new"):
        write_jsonl(project / f"{name}.jsonl", [{"id": f"{name} {n}", "q": name} for n in range(4)])
    monkeypatch.chdir(project)
    first = [
        "train",
        "long_lived.py:solve",
        "--train",
        "train.jsonl",
        "--val",
        "val.jsonl",
        "--model",
        "b",
    ]
    settings = [
        f"engine={BANDIT}",
        "group_size=4",
        "adapters=[]",
        "executor=inline",
        "keep_checkpoints=3",
        "val_every=2",
    ]
    assert (
        main([*first, "--run", "run", "--steps", "2", *(f"--set={each}" for each in settings)]) == 0
    )

    monkeypatch.chdir(tmp_path)
    (project / "long_lived.py").write_text(f"{AGENT}# edited\n")
    capsys.readouterr()
    assert main(["train", "--run", "project/run", "--steps", "5"]) == 0
    assert "long_lived.py has changed" in capsys.readouterr().err
    metrics = Stored(project / "run").metrics
    assert (max(metrics), metrics[5]["rollouts"], "val_reward" in metrics[4]) == (5, 16, True)

    from agl._storage.lineage import resolve_model

    best = max((0, 2, 4, 5), key=lambda step: metrics[step]["val_worst_case"])
    assert best and resolve_model("run@best").endswith(f"step-00000{best}")
    assert resolve_model("run@3").endswith("step-000003")
    with pytest.raises(agl.UsageError, match=r"has kept are .*3, 4, 5"):
        resolve_model("run@1")
    assert main(["train", "--run", "run", "--train", "new.jsonl"]) == 2
    assert "give --model run and a new --run" in capsys.readouterr().err
    assert (
        main(["train", "--run", "absent"]) == 2 and "--train is required" in capsys.readouterr().err
    )


def test_a_run_remembers_no_key(tmp_path):
    from agl._training.invocation import Invocation

    settings = {"endpoint": "http://h/v1?key=sk-1", "store": "postgresql://me:sk-2@h/db"}
    settings["rewards"] = "[{use: judge, endpoint: 'http://h/v1?key=sk-3'}]"
    assert "sk-" not in json.dumps(Invocation(settings=settings).to_store(tmp_path))


def test_a_missing_plugins_error_is_a_whole_command(monkeypatch):
    from agl._contracts.registry import load_plugin, registry

    monkeypatch.delitem(registry().targets["engine"], "torch")
    with pytest.raises(agl.UsageError, match=r"pip install \S+/backends/renderer \S+/engine-torch"):
        load_plugin("engine", "torch")


def test_an_evaluation_shows_progress_with_no_terminal(monkeypatch, capsys):
    monkeypatch.setattr("agl._training.progress._QUIET_SECONDS", 0)
    agl.Trainer(model="m", engine="scripted", adapters=[]).evaluate(wants_b, [{}] * 3)
    assert "evaluation 3/3" in capsys.readouterr().err
