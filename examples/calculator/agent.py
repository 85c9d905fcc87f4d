"""An agent with a calculator, on the OpenAI client's tool calls."""

import ast
import json
import math
import operator
import re
from typing import Any

from openai import OpenAI

import agl

SIGNS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
SIGNS |= {ast.Div: operator.truediv, ast.USub: operator.neg}
EXPRESSION = {"type": "object", "properties": {"expression": {"type": "string"}}}
TOOL: Any = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Works out an expression with + - * / and brackets.",
        "parameters": EXPRESSION | {"required": ["expression"]},
    },
}


def value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.BinOp(left, sign, right):
            return SIGNS[type(sign)](value(left), value(right))
        case ast.UnaryOp(sign, operand):
            return SIGNS[type(sign)](value(operand))
    raise ValueError


@agl.span("calculate")
def calculate(arguments: str) -> str:
    try:
        return (
            f"{value(ast.parse(json.loads(arguments)['expression'][:200], mode='eval').body):.12g}"
        )
    except (ArithmeticError, LookupError, SyntaxError, TypeError, ValueError):
        return "That is not an expression of numbers with + - * /."


@agl.rollout
def solve(task: dict[str, Any], llm: agl.LLM) -> float:
    client = OpenAI(base_url=llm.base_url, api_key=llm.api_key)
    messages: list[Any] = [
        {"role": "system", "content": "Use the calculator. End your answer with the number."},
        {"role": "user", "content": task["question"]},
    ]
    for _ in range(6):
        answer = client.chat.completions.create(model=llm.model, messages=messages, tools=[TOOL])
        messages.append(reply := answer.choices[0].message)
        if not reply.tool_calls:
            numbers = re.findall(r"-?\d+(?:\.\d+)?", (reply.content or "").replace(",", ""))
            return float(bool(numbers) and math.isclose(float(numbers[-1]), float(task["answer"])))
        for call in reply.tool_calls:
            result = calculate(call.function.arguments if call.type == "function" else "")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return 0.0
