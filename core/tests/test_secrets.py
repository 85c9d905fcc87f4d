"""No token or password reaches run.json, the store or a logger."""

import contextlib

import pytest
from harness import ModelServer, ask, fit_bandit, say

import agl
from agl._contracts.masking import HIDDEN, masked_settings
from agl._storage.run_folder import RunFolder
from agl._training.invocation import Invocation
from agl._training.options import CoreOptions
from agl._training.plan import Plan
from agl.plugin import ChatRequest, load_plugin
from agl_algorithm_rl import GRPO

SECRET = "s3cr3tV4lue99887766"
GIVEN = {
    "vllm_env": f"{{HF_TOKEN: {SECRET}, CUDA_VISIBLE_DEVICES: '1'}}",
    "vllm_env.ANYTHING": SECRET,
    "vllm_flags": {"api-key": SECRET, "max-num-batched-tokens": 512},
    "vllm_servers": [f"http://me:{SECRET}@gpu:8000"],
    "verl.trainer.wandb_api_key": SECRET,
    "critic_endpoint": f"https://critic/v1?key={SECRET}",
    "rewards": f"[{{use: judge, settings: {{apiKey: {SECRET}}}}}]",
    "command": f"DB_PASSWORD={SECRET} node agent.js --token '{SECRET}' --max-tokens 5",
    "store": f"postgresql://me:{SECRET}@db/agl",
}
heard = []


class Flagged(GRPO):
    class Options(GRPO.Options):
        flags: dict = {}  # noqa: RUF012
        urls: list[str] = []  # noqa: RUF012


class Listener:
    @contextlib.contextmanager
    def logging(self, spec):
        heard.append(spec.settings)
        yield lambda step, metrics: None


def test_what_a_run_remembers_of_its_command_holds_no_secret(tmp_path, caplog):
    stored = Invocation(None, "t.jsonl", None, GIVEN).to_store(tmp_path)
    assert SECRET not in str(stored) and "--max-tokens 5" in stored["settings"]["command"]
    RunFolder(tmp_path).update(invocation=stored)
    with pytest.raises(agl.UsageError, match="vllm_servers held a secret"):
        Invocation(settings={"run": tmp_path}).merged_with_saved()
    again = {name: GIVEN[name] for name in ("vllm_servers", "rewards", "command")}
    (tmp_path / "checkpoints/step-000001").mkdir(parents=True)
    resumed = Invocation(settings={"run": tmp_path, **again}).merged_with_saved().settings
    assert resumed["vllm_env"] == {"CUDA_VISIBLE_DEVICES": "1"} and HIDDEN not in str(resumed)
    assert resumed["vllm_flags"] == {"max-num-batched-tokens": 512}
    assert "vllm_env.HF_TOKEN is a secret" in caplog.text


def test_no_file_of_a_run_and_no_logger_gets_one(tmp_path, monkeypatch):
    monkeypatch.setenv("CRM_API_TOKEN", f"env-{SECRET}")

    def solve(task, llm):
        agl.emit_message(f"connecting to redis://:{SECRET}@cache")
        if (letter := ask(llm, "Pick.")) == "a":
            raise RuntimeError(f"bad token env-{SECRET}")
        return float(letter == "b")

    settings = {"flags": {"hf-token": SECRET}, "urls": GIVEN["vllm_servers"], "steps": 1}
    fit_bandit(
        solve,
        tmp_path,
        algorithm=f"{__name__}:Flagged",
        log_to=[f"{__name__}:Listener"],
        **settings,
    )
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert not [path.name for path in files if SECRET.encode() in path.read_bytes()]
    assert heard[-1]["flags"] == {"hf-token": HIDDEN} and SECRET not in str(heard)


def test_no_ordinary_setting_is_taken_for_a_secret():
    kinds = [CoreOptions, GRPO.Options, load_plugin("engine", "vllm").Options]
    settings = {name: "x" for kind in kinds for name in kind.model_fields}
    settings |= {"verl": {"data.prompt_key": "q", "model.eos_token": "</s>"}}
    assert masked_settings(settings) == settings


@pytest.mark.parametrize(
    ("policy", "own_key", "sent"),
    [("same", "", "policy"), (None, "", "policy"), ("other", "", None), ("other", "own", "own")],
)
async def test_the_policys_key_goes_to_no_other_server(server, monkeypatch, policy, own_key, sent):
    monkeypatch.setenv("AGL_ENDPOINT_KEY", "policy")
    monkeypatch.setenv("AGL_HELPER_KEY", own_key)
    with ModelServer() as other:
        endpoint = {"same": server.url, "other": other.url}.get(policy)
        plan = Plan({"model": "m", "engine": "scripted", "endpoint": endpoint})
        judge = plan.other_engine("judge", None, server.url)
        await judge.start()
        await judge.complete(ChatRequest(say("Hi")))
        await judge.close()
    assert server.keys == [sent and f"Bearer {sent}"]
