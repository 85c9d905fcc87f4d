"""Fixtures for every package's tests. Their helpers are in tests/harness.py."""

import contextlib
import functools
import gc
import importlib.util
import os
import signal

import pytest
import services
from harness import SMOL, ModelServer, save_tiny_model

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(20_000)  # as the `agl` command does
os.environ |= {
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "not-a-key",
}
for name in (
    "OPENAI_BASE_URL",
    "OPENAI_API_BASE",
    "ANTHROPIC_BASE_URL",
    "AGL_ENDPOINT_KEY",
    "AGL_HELPER_KEY",
):
    os.environ.pop(name, None)

# `make test-verl` runs these in verl's own environment.
collect_ignore = [] if importlib.util.find_spec("verl") else ["algorithms/verl"]


def pytest_collection_finish():
    gc.freeze()  # or each full collection takes a second to walk what the imports made


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution for this test, with these entry points and this module."""
    from agl._contracts.registry import registry

    def add(name, entry_points="", source=None):
        (info := tmp_path / f"site/{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[agl]\n{entry_points}")
        if source:
            (info.parent / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(info.parent)
        registry.cache_clear()

    yield add
    registry.cache_clear()


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model folder: a random two-layer Llama, with a small vocabulary."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), "llama")


@pytest.fixture(scope="session")
def program():
    """Finds a program. Where one is missing the test is skipped, but in CI it fails."""

    def find(name):
        try:
            return services.program(name)
        except services.Missing as missing:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(missing))

    return find


@pytest.fixture(scope="session")
def database(program):
    """Gives the URL and the process of a real database, which starts when first asked for."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(kind):
            if needed := {"postgresql": "initdb", "mongodb": "mongod"}.get(kind):
                program(needed)
            return stack.enter_context(services.database(kind))

        yield start
