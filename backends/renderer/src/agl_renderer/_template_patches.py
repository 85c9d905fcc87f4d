"""Jinja to prepend to a chat template that lacks tools, a system role or plain-string content.

It is Jinja, and not Python, so that an exported model carries the template that it was trained on.
"""

import json
from collections.abc import Mapping
from typing import Any

HERMES_TOOLS = r"""
{%- set agl = namespace(messages=[], text='', after_result=false) -%}
{%- for message in messages -%}
    {%- set agl.text = message['content'] or '' -%}
    {%- if message['role'] == 'tool' -%}
        {%- set agl.text = '<tool_response>\n' + agl.text + '\n</tool_response>' -%}
        {%- if agl.after_result -%}
            {%- set agl.text = agl.messages[-1]['content'] + '\n' + agl.text -%}
            {%- set agl.messages = agl.messages[:-1] -%}
        {%- endif -%}
        {%- set agl.messages = agl.messages + [{'role': 'user', 'content': agl.text}] -%}
    {%- elif message['tool_calls'] -%}
        {%- for call in message['tool_calls'] -%}
            {%- set agl.text = agl.text + ('\n' if agl.text else '') + '<tool_call>\n{"name": '
                + (call['function']['name'] | tojson) + ', "arguments": '
                + (call['function']['arguments'] | tojson) + '}\n</tool_call>' -%}
        {%- endfor -%}
        {%- set agl.messages = agl.messages + [{'role': message['role'], 'content': agl.text,
            'reasoning_content': message['reasoning_content'] or ''}] -%}
    {%- else -%}
        {%- set agl.messages = agl.messages + [message] -%}
    {%- endif -%}
    {%- set agl.after_result = message['role'] == 'tool' -%}
{%- endfor -%}
{%- if tools -%}
    {%- set agl.text = 'You can call these functions:\n<tools>\n' -%}
    {%- for tool in tools -%}
        {%- set agl.text = agl.text + (tool | tojson) + '\n' -%}
    {%- endfor -%}
    {%- set agl.text = agl.text + '</tools>\nTo call one, reply with its name and arguments as '
        + 'JSON, like this:\n<tool_call>\n{"name": "function_name", "arguments": {...}'
        + '}\n</tool_call>' -%}
    {%- if agl.messages[0]['role'] == 'system' -%}
        {%- set agl.text = agl.messages[0]['content'] + '\n\n' + agl.text -%}
        {%- set agl.messages = agl.messages[1:] -%}
    {%- endif -%}
    {%- set agl.messages = [{'role': 'system', 'content': agl.text}] + agl.messages -%}
{%- endif -%}
{%- set messages = agl.messages -%}
{%- set tools = none -%}
""".strip()

SYSTEM_AS_USER = r"""
{%- if messages[0]['role'] == 'system' and messages[1:] and messages[1]['role'] == 'user' -%}
    {%- set messages = [{'role': 'user',
        'content': messages[0]['content'] + '\n\n' + messages[1]['content']}] + messages[2:] -%}
{%- endif -%}
""".strip()

TEXT_AS_PARTS = r"""
{%- set agl = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set agl.messages = agl.messages + [dict(message, content=[{'type': 'text',
        'text': message['content']}]) if message['content'] is string else message] -%}
{%- endfor -%}
{%- set messages = agl.messages -%}
""".strip()


def defaults(variables: Mapping[str, Any]) -> str:
    """Jinja that gives each variable this value, unless the caller passes another."""
    # Jinja drops one line break after a block. Ours takes that, so the template keeps its own.
    return "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in variables.items()
    )


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
