"""Which tokens a schema allows next. The sampler and the learner apply the same masks."""

import functools
import json
from collections.abc import Collection
from typing import Any

import llguidance
import llguidance.hf
import torch

from agl.plugin import RequestError
from agl_renderer import JSON_LAYOUT, structured_outputs


class Constraint:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def forbidden(self) -> torch.Tensor:
        bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RequestError(f"the JSON schema cannot be enforced: {cause}")
        return torch.frombuffer(bytearray(bias), dtype=torch.uint8) == 0

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int, end_ids: Collection[int]) -> None:
        self._arguments = (tokenizer, vocabulary, sorted(end_ids))

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(*self._arguments)

    def constraint(self, schema: dict[str, Any]) -> Constraint:
        from_json, text = llguidance.LLMatcher.grammar_from_json_schema, json.dumps(schema)
        grammar = structured_outputs(schema).get("grammar") or from_json(text, JSON_LAYOUT)
        return Constraint(llguidance.LLMatcher(self._tokenizer, grammar, log_level=0))
