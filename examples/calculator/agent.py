"""LangGraph's prebuilt ReAct agent, with a calculator. Nothing in it knows of AGL."""

import ast
import math
import operator
import re
from typing import Any

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

SIGNS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
SIGNS |= {ast.Div: operator.truediv, ast.USub: operator.neg}


def value(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.BinOp(left, sign, right):
            return SIGNS[type(sign)](value(left), value(right))
        case ast.UnaryOp(sign, operand):
            return SIGNS[type(sign)](value(operand))
    raise ValueError


def calculate(expression: str) -> str:
    """Evaluate an arithmetic expression such as (3+4)*2."""
    try:
        return f"{value(ast.parse(expression.strip()[:200], mode='eval').body):.12g}"
    except (ArithmeticError, LookupError, SyntaxError, ValueError):
        return "That is not an expression of numbers with + - * /."


agent = create_agent(
    ChatOpenAI(model="gpt-4o-mini"),
    tools=[calculate],
    system_prompt="Use the calculator for arithmetic. Then give the final number.",
)


def solve(task: dict[str, Any]) -> float:
    """The reward: 1 if the last number in the answer is right."""
    state = agent.invoke({"messages": [{"role": "user", "content": task["question"]}]})
    numbers = re.findall(r"-?\d+(?:\.\d+)?", state["messages"][-1].text.replace(",", ""))
    return float(bool(numbers) and math.isclose(float(numbers[-1]), float(task["answer"])))
