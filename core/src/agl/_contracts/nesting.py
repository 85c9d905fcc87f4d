"""How deep a JSON text nests, found without parsing it."""

import itertools

MAX_DEPTH = 100

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_STEP = {**dict.fromkeys(b"[{", 1), **dict.fromkeys(b"]}", -1)}


def structure_of(json_text: bytes) -> bytes:
    """The brackets and commas outside strings."""
    unescaped = json_text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE.replace(b'"', b"")).replace(b'""', b"")
    return b"".join(marks.split(b'"')[::2])


def nests_deeper(json_text: bytes, limit: int) -> bool:
    return is_deeper(structure_of(json_text), limit)


def is_deeper(structure: bytes, limit: int) -> bool:
    depths = itertools.accumulate(map(_STEP.__getitem__, structure.translate(None, b",")))
    return any(map(limit.__lt__, depths))
