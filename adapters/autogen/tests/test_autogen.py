import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import SelectorGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from harness import evaluate, vllm_reply


@pytest.fixture
def client():
    return OpenAIChatCompletionClient(model="gpt-4.1-mini")


def test_a_selectors_own_calls_are_captured_under_no_members_name(server, tmp_path, client):
    server.script = lambda body: vllm_reply(body, "critic")

    async def solve(task):
        members = [AssistantAgent(name, client) for name in ("writer", "critic")]
        return len((await SelectorGroupChat(members, client, max_turns=1).run(task="go")).messages)

    assert [t.agent for t in evaluate(solve, server, tmp_path).triplets] == [None, "critic"]


@pytest.mark.parametrize(("concurrency", "failed"), [(2, 1), (1, 0)])
def test_an_assistant_is_never_in_two_rollouts_at_once(
    server, tmp_path, client, concurrency, failed
):
    shared = AssistantAgent("writer", client)

    async def solve(task):
        await shared.run(task="go")
        await asyncio.sleep(0.5)
        return 1

    stored = evaluate(solve, server, tmp_path, [{}, {}], attempts=1, concurrency=concurrency)
    errors = [rollout.error for rollout in stored.rollouts if rollout.error]
    assert len(errors) == failed
    assert all("two rollouts are using one AssistantAgent" in error for error in errors)
