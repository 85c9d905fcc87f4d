"""Answers an attempt's calls with replies to imitate, encoded with the model's own tokenizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from agl._contracts.capabilities import Renders
from agl._contracts.chat import ChatRequest, Choice, Completion, Message
from agl._contracts.trajectories import Triplet


@dataclass
class Demonstration:
    replies: Sequence[Message]
    engine: Renders
    selects: Callable[[Triplet], bool]
    _turns: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each attempt, which reply each of its calls got."""

    def answer(self, request: ChatRequest, call: str, replaces: str | None) -> Completion | None:
        """None if the model is to answer. A call that is sent again gets the same reply."""
        turns = self._turns.setdefault(request.conversation, {})
        turn = turns.get(replaces or "", len(set(turns.values())))
        if turn >= len(self.replies):
            return None
        reply = self.replies[turn]
        if not self.selects(triplet := self.engine.encode(request, reply)):
            return None
        turns[call] = turn
        prompt, response = triplet.prompt_ids, triplet.response_ids
        choice = Choice(reply, "tool_calls" if reply.get("tool_calls") else "stop", response)
        return Completion(
            [choice] * request.n, prompt, len(prompt), len(response), policy=triplet.policy, cost=0
        )
