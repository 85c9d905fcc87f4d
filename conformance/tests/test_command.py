import json
import subprocess
import sys

import pytest
from broken import toy
from pydantic import BaseModel, Field

from agl._gateway.schema_examples import example
from agl_conformance._cli import main

TOY = ["adapter", "broken.adapter:Sound"]


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_failure_names_its_rule_and_its_fix_and_is_written_as_json(capsys, tmp_path):
    flags = ["--rule", "order", "--rule", "keys", "--set", "url=sqlite:///{folder}/store.db"]
    assert main(["store", "broken.store:Order", *flags]) == 1
    shown = " ".join(capsys.readouterr().out.split())
    assert "order FAILED" in shown and "fix: Claim the oldest" in shown and "keys passed" in shown
    report = json.loads((tmp_path / "conformance-store-broken.store-Order.json").read_text())
    assert (report["format"], report["passed"]) == (1, False)
    assert [rule["status"] for rule in report["kits"][0]["rules"]] == ["failed", "passed"]


@pytest.mark.parametrize(
    ("rule", "excuses", "status", "detail"),
    [
        ("streaming", {}, "failed", "the kit has no `stream`"),
        ("streaming", {"streaming": ""}, "failed", "needs a reason"),
        ("streaming", {"streaming": "it has none"}, "unsupported", "it has none"),
        ("isolation", {"isolation": "too hard"}, "failed", "cannot be listed"),
    ],
)
def test_only_an_optional_rule_is_switched_off_and_only_with_a_reason(
    rule, excuses, status, detail, monkeypatch, capsys
):
    monkeypatch.delattr(toy, "stream")
    monkeypatch.setattr(toy, "unsupported", excuses, raising=False)
    assert main([*TOY, "--rule", rule, "--json"]) == (status == "failed")
    (result,) = json.loads(capsys.readouterr().out)["kits"][0]["rules"]
    assert result["status"] == status and detail in result["detail"]


def test_a_call_that_escapes_routing_goes_nowhere_and_is_named(monkeypatch, capsys):
    def connect():
        clients = toy.Clients()
        clients.sync = toy.OpenAI(base_url="https://provider.invalid/v1", max_retries=0)
        return clients

    monkeypatch.setattr(toy, "connect", connect)
    assert main([*TOY, "--rule", "capture"]) == 1
    assert "it tried to reach provider.invalid:443" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adapter", "langraph"], "did you mean 'langgraph'"),
        (["store", "sqlite", "--rule", "speed"], "unknown rule 'speed'"),
        (["store", "sqlite", "--set", "url"], "key=value"),
        (["store", "postgresql"], "--set url="),
        ([*TOY, "--kit", "nowhere"], "the kit nowhere fails to import"),
        (["adapter", "broken.toy:Bot"], "has no sample agents"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_pytest_plugin_adds_a_test_for_each_rule(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from agl.plugin import ScriptedEngine\n"
        "class Silent(ScriptedEngine):\n"
        "    async def reply(self, request, draws):\n"
        "        return {'role': 'assistant', 'content': 'Always the same.'}\n"
    )
    command = [sys.executable, "-m", "pytest", "--agl-conformance", "engine:mine:Silent"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert "2 failed, 7 passed, 3 skipped" in done.stdout
    assert "seen: every seed gives the same reply\nfix: Draw each" in done.stdout


def test_a_scripted_reply_fits_its_schema():
    class Step(BaseModel):
        share: float = Field(gt=0, lt=1)
        count: int = Field(gt=5)
        debt: int = Field(le=-3)
        code: str = Field(min_length=9, max_length=9)
        then: "Step | None"

    class Plan(BaseModel):
        steps: list[Step] = Field(min_length=2)
        pair: tuple[bool, str]

    plan = Plan.model_validate(example(Plan.model_json_schema(), "text"))
    assert (len(plan.steps), plan.pair) == (2, (True, "text"))
