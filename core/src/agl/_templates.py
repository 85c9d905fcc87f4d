"""Lets a prompt show JSON or code without doubling its braces."""

import re
import string

_FIELD = r"[^\W\d][\w -]*(?:\.\w+|\[[^\]{}]+\])*(?:![rsa])?(?::[^\s{}\"'][^{}\"'\n]*)?"


def as_format_string(template: str) -> str:
    """One that is a format string already stays as it is. In any other, only `{name}` is filled."""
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
