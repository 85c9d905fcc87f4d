"""The three ways in which models write a call's arguments: how to read each, and its grammar.

A reader takes the text and a position, and returns the arguments and where they end. It raises
ValueError if they are malformed.
"""

import contextlib
import json
import re
from typing import Any, NoReturn

from agl_renderer._lark import Lark, Schema, either

Arguments = dict[str, Any]
# Bounded in length, or searching a very long word would take quadratic time.
NAME = r"[^\s<>\[\]{}]{1,256}"
# The gateway allows 100 levels of JSON, and the request around a call uses some of them.
_MAX_DEPTH = 64
_SPACE = re.compile(r"\s*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Models put real line breaks in strings.
_DECODER = json.JSONDecoder(strict=False, parse_constant=_refuse)


def loose_regex(text: str) -> str:
    """A regular expression for this text, with any white space around its tags."""
    return r"\s*".join(map(re.escape, re.sub(r"(?<=[>\]])(?=[<\[])", " ", text).split()))


def skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def read_json(text: str, at: int) -> tuple[Any, int]:
    return _DECODER.raw_decode(text, skip_space(text, at))


def as_arguments(value: Any) -> Arguments:
    """Granite often writes the object inside a string."""
    value = _DECODER.decode(value) if isinstance(value, str) else value
    if not isinstance(value, dict):
        raise ValueError("the arguments are not an object")
    return value


def check_serializable(value: Any) -> None:
    """Raises ValueError unless an agent could read it as JSON, and send it back."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
        if not level:
            # Python reads 1e999 as infinity, and half a surrogate pair as a character.
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
            return
    raise ValueError("the arguments nest too deep")


class JsonArguments:
    def read(self, text: str, at: int, parameters: Schema) -> tuple[Arguments, int]:
        value, end = read_json(text, at)
        return as_arguments(value), end

    def grammar(self, lark: Lark, parameters: Schema) -> str:
        return lark.json(parameters)


class TaggedArguments:
    """XML-style: each value is between tags, unquoted, so only the schema tells "1" from 1."""

    def __init__(self, pattern: str) -> None:
        self._before, _, self._after = pattern.partition("{value}")
        opening, _, closing = self._before.partition("{key}")
        line_break = r"\n?" if self._before.endswith("\n") else ""
        self._pattern = re.compile(
            rf"\s*+{loose_regex(opening)}(?>(?P<key>[^<>]{{1,256}}?){loose_regex(closing)}){line_break}"
            rf"(?P<value>.*?){line_break}{loose_regex(self._after)}",
            re.DOTALL,
        )

    def read(self, text: str, at: int, parameters: Schema) -> tuple[Arguments, int]:
        arguments = {}
        while found := self._pattern.match(text, at):
            key, at = found["key"].strip(), found.end()
            schema = _properties(parameters).get(key)
            arguments[key] = _typed(found["value"], _types(schema, parameters))
        return arguments, at

    def grammar(self, lark: Lark, parameters: Schema) -> str:
        parts = []
        for key, schema in _properties(parameters).items():
            schema = _resolved(schema, parameters)
            is_flag = _types(schema, parameters) == {"boolean"}
            if choices := _choices(schema) or ["true", "false", "True", "False"] * is_flag:
                written = [c if isinstance(c, str) else json.dumps(c) for c in choices]
                value = either([lark.text(each + self._after) for each in written])
            elif _types(schema, parameters) - {"null"} in ({"string"}, set()):
                value = lark.until(self._after)
            else:
                shared = {k: v for k, v in parameters.items() if k in ("$defs", "definitions")}
                value = f"{lark.json(shared | schema)} {lark.text(self._after)}"
            optional = "" if key in parameters.get("required", ()) else "?"
            parts.append(f"({lark.text(self._before.replace('{key}', key))} {value}){optional}")
        return " ".join(parts)


class QuotedArguments:
    """Gemma 4's JSON: keys are unquoted, and a special token quotes strings, with no escapes."""

    _KEY = re.compile(r'([{,])\s*([^\s{}\[\],:"][^{}\[\],:]*+):')

    def __init__(self, quote: str, closer: str) -> None:
        self._quote = quote
        self._bare_end = re.compile(f"{re.escape(quote)}|{re.escape(closer)}")

    def read(self, text: str, at: int, parameters: Schema) -> tuple[Arguments, int]:
        pieces = []
        while found := self._bare_end.search(text, at):
            bare = text[at : found.start()]
            keyed = self._KEY.sub(lambda key: f"{key[1]}{json.dumps(key[2].rstrip())}:", bare)
            pieces.append(re.sub(r"(?<=[:,\[])None\b", "null", keyed))
            if found[0] != self._quote:
                return as_arguments("".join(pieces)), found.start()
            end = text.index(self._quote, found.end())
            pieces.append(json.dumps(text[found.end() : end]))
            at = end + len(self._quote)
        raise ValueError("the call is not closed")

    def grammar(self, lark: Lark, parameters: Schema) -> str:
        quote = self._quote
        string = lark.rule(f"{lark.text(quote)} {lark.until(quote)}")
        anything = lark.rule()
        any_object = _listed("{", rf'/\w+/ ":" {anything}', "}")
        scalar = lark.json({"type": ["number", "boolean", "null"]})
        lark.complete(anything, either([string, scalar, _listed("[", anything, "]"), any_object]))
        references: dict[str, str] = {}

        def value(schema: Any) -> str:
            if not isinstance(schema, dict):
                return anything
            if reference := schema.get("$ref"):
                if reference not in references:
                    references[reference] = lark.rule()
                    lark.complete(references[reference], value(_resolved(schema, parameters)))
                return references[reference]
            if choices := _choices(schema):
                written = [quote + c + quote if type(c) is str else json.dumps(c) for c in choices]
                return either(list(map(lark.text, written)))
            if members := schema.get("anyOf") or schema.get("oneOf"):
                return either(list(map(value, members)))
            kinds = sorted(_types(schema, parameters))
            return either([of_type(kind, schema) for kind in kinds]) if kinds else anything

        def of_type(kind: str, schema: Schema) -> str:
            if kind == "array":
                return _listed("[", value(schema.get("items")), "]")
            if kind != "object":
                return string if kind == "string" else lark.json(schema | {"type": kind})
            if not (properties := _properties(schema)):
                return '"{}"' if schema.get("additionalProperties") is False else any_object
            required = schema.get("required", ())
            pairs = {k: f"{lark.text(f'{k}:')} {value(v)}" for k, v in properties.items()}
            needed = [pair for key, pair in pairs.items() if key in required]
            others = [lark.rule(pair) for key, pair in pairs.items() if key not in required]

            def then(rest: list[str]) -> str:
                return " ".join(f'("," {pair})?' for pair in rest)

            if needed:
                return '"{" ' + ' "," '.join(needed) + f' {then(others)} "}}"'
            firsts = [f"{pair} {then(others[n + 1 :])}" for n, pair in enumerate(others)]
            return f'"{{" {either(firsts)}? "}}"'

        return of_type("object", parameters)


def parser_for(
    pattern: str | None, quote: str | None, closer: str
) -> JsonArguments | TaggedArguments | QuotedArguments:
    if pattern:
        return TaggedArguments(pattern)
    return QuotedArguments(quote, closer) if quote else JsonArguments()


def _listed(opener: str, item: str, closer: str) -> str:
    return f'("{opener}" ({item} ("," {item})*)? "{closer}")'


def _properties(schema: Any) -> dict[str, Any]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def _choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum") or []


def _resolved(schema: Any, root: Schema) -> Schema:
    """What a `$ref` points to. An empty schema allows anything."""
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _types(schema: Any, root: Schema) -> set[str]:
    schema = _resolved(schema, root)
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else set(declared)
    types |= {"string" for choice in _choices(schema) if isinstance(choice, str)}
    members = schema.get("anyOf") or schema.get("oneOf") or ()
    return types.union(*(_types(member, root) for member in members))


def _typed(text: str, types: set[str]) -> Any:
    with contextlib.suppress(ValueError):
        value = _DECODER.decode(_PYTHON_WORDS.get(text.strip(), text))
        kind = "null" if value is None else _JSON_TYPES.get(type(value))
        if kind and ("string" not in types or kind in types):
            return value
    return text
