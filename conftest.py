"""Fixtures for every package's tests. Their helpers are in tests/harness.py."""

import os

import pytest
from harness import SMOL, ModelServer, save_tiny_model

os.environ |= {
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENAI_API_KEY": "not-a-key",
}
for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL", "AGL_ENDPOINT_KEY"):
    os.environ.pop(name, None)


@pytest.fixture
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model folder: a random two-layer Llama, with a small vocabulary."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), "llama")
