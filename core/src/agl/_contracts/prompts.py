"""Lets a prompt show JSON or code without doubling its braces."""

import re
import string
from dataclasses import dataclass
from typing import Any

_FIELD = r"[^\W\d][\w -]*(?:\.\w+|\[[^\]{}]+\])*(?:![rsa])?(?::[^\s{}\"'][^{}\"'\n]*)?"


def as_format_string(template: str) -> str:
    """Escapes every brace except those of a `{name}`. A valid format string stays as it is."""
    try:
        fields = [
            f"{name}:{spec}" if spec and "{" not in spec else name
            for _, name, spec, _ in string.Formatter().parse(template)
            if name is not None
        ]
        if all(re.fullmatch(_FIELD, field) for field in fields):
            return template
    except ValueError:
        pass
    return re.sub(rf"(\{{{_FIELD}\}})|[{{}}]", lambda found: found[1] or found[0] * 2, template)


@dataclass(frozen=True)
class PromptTemplate:
    """A prompt with `str.format` placeholders. The braces of a JSON example stay as they are."""

    template: str

    def format(self, /, **values: Any) -> str:
        try:
            return self.template.format(**values)
        except (LookupError, ValueError):
            if (escaped := as_format_string(self.template)) == self.template:
                raise
        return escaped.format(**values)
