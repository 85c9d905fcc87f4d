"""The suite can fail: each rule catches the plugin that was broken for it."""

import importlib

import pytest

from agl_conformance._checking import KINDS, check, rules_of, subjects

RULES = {f"{kind} {rule.name}": (kind, rule) for kind in KINDS for rule in rules_of(kind)}


@pytest.mark.parametrize(("kind", "rule"), RULES.values(), ids=RULES)
def test_a_broken_plugin_is_caught_by_its_rule(kind, rule, tmp_path):
    name = f"broken.{kind}:{rule.name.title().replace('-', '')}"
    settings = {
        "executor": {"patience": 5},
        "store": {"url": "sqlite:///{folder}/s.db"},
        "device": {"compile": False},  # compiled kernels would bypass the broken ones
    }.get(kind, {})
    (subject,) = subjects(kind, name, settings, None)
    try:
        result = check(kind, rule, subject)
    finally:
        if kind == "adapter":
            importlib.import_module("broken.adapter").left_behind.close()
    assert result.status == "failed"
    assert subject.plugin.seen in result.detail
    assert result.fix == rule.fix != ""


@pytest.mark.parametrize("kind", ["adapter", pytest.param("environment", marks=pytest.mark.slow)])
def test_the_plugin_that_they_were_made_from_passes(kind):
    (subject,) = subjects(kind, f"broken.{kind}:Sound", {}, None)
    results = [check(kind, rule, subject) for rule in rules_of(kind)]
    assert [result for result in results if result.status != "passed"] == []
