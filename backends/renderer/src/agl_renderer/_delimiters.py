"""Keeps a user's or a tool's text from ending its own turn, or forging another.

A tokenizer turns the text `<|im_end|>` into the special token wherever it appears. So a delimiter
inside a message gets a secret marker before rendering, and is then encoded as ordinary text.
"""

import functools
import re
import secrets
from collections.abc import Collection
from typing import Any

import tokenizers

from agl.plugin import Message

# No agent can write it. It is plain ASCII, so a template's `tojson` leaves it alone.
_MARK = secrets.token_hex(16)


class Delimiters:
    def __init__(self, tokenizer: Any, tokens: Collection[str]) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens
        self._pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"

    def escape(self, message: Message) -> Message:
        if message["role"] not in ("user", "tool"):
            return message
        content = re.sub(f"(?s)(?={self._pattern}).", rf"\g<0>{_MARK}", message["content"])
        return message | {"content": content}

    @staticmethod
    def unescape(text: str) -> str:
        return text.replace(_MARK, "")

    def encode(self, text: str) -> list[int]:
        if _MARK not in text:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        # Invert the marking: `_strict` wants it on the template's own delimiters, and no others.
        text = re.sub(f"({self._pattern})|{_MARK}", lambda m: m[1] + _MARK if m[1] else "", text)
        backend, own_ids = self._strict
        ids = backend.encode(text, add_special_tokens=False).ids
        return [own for id in ids for own in own_ids.get(id, (id,))]

    @functools.cached_property
    def _strict(self) -> tuple[Any, dict[int, list[int]]]:
        """A tokenizer that treats only marked delimiters as special, and its ids' real ids."""
        own = self._tokenizer.backend_tokenizer
        backend: Any = tokenizers.Tokenizer(own.model)
        backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
        added = {
            id: tokenizers.AddedToken(
                token.content + _MARK * (token.content in self._tokens),
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id, token in own.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        own_ids = {backend.token_to_id(token.content): [id] for id, token in added.items()}
        for token in self._tokens:  # a SentencePiece model can build one from its letters
            if (id := own.model.token_to_id(token)) is not None:
                own_ids[id] = [piece.id for each in token for piece in own.model.tokenize(each)]
        return backend, own_ids
