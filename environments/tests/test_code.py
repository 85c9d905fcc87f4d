"""Right code passes a task's tests from its own sandbox, and no other code does."""

import pytest

import agl
from agl_environments import CodeEnv


@pytest.fixture(autouse=True)
def _bubblewrap(program):
    program("bwrap")


def verdict(solution, tests, **task):
    env = CodeEnv(seconds=30)
    env.reset(options={"prompt": "Write it.", "tests": tests, **task})
    return env.step(solution)[0].removeprefix("The tests ")


VALUES = """
import collections as c, datetime as d, decimal, fractions
for value in [
    None, True, 1, 1.0, -0.0, float("nan"), 10**40, 1j, "é\\ud800", b"\\0", bytearray(b"a"), ...,
    (1, [2.0, {3: {True}}]), frozenset([(1,)]), range(1, 9, 2), slice(1), {1: 2}.items(), int,
    c.Counter("aab"), c.OrderedDict(b=1, a=2), c.defaultdict(list, a=[1]), c.deque([1], 2),
    decimal.Decimal("1.10"), fractions.Fraction(1, 3), d.datetime(2020, 1, 2, tzinfo=d.UTC),
    KeyError("k"), FileNotFoundError(2, "gone", "name"), ExceptionGroup("both", [ValueError(1)]),
]:
    text, copy = described(value)
    assert (type(copy), repr(copy), text) == (type(value), repr(value), repr(value)), value
assert described(10**5000, text=False)[1] == 10**5000
"""
RIGHT = {
    "values": (
        "import copy\ndef described(x, text=True): return text and repr(x), "
        "x if hasattr(x, 'mapping') else copy.deepcopy(x)",
        VALUES,
        "",
    ),
    "changes in place": (
        "def sort(xs): xs[0].sort(); xs.append(xs); return xs",
        "inner = [2, 1]; xs = [inner]\nassert sort(xs) is xs is xs[1] and inner == [1, 2]",
        "",
    ),
    "exceptions": (
        "import json\nclass Own(KeyError):\n  def __init__(s, a, b): s.total = a + b\n"
        "def f(n):\n  if n == 2: json.loads('')\n  raise [Own(1, 2), Given('x')][n]",
        "import json\ndef caught(n):\n  try: f(n)\n  except Exception as e: return e\n"
        "assert [type(caught(n)) for n in range(3)] == [Own, Given, json.JSONDecodeError]\n"
        "assert isinstance(caught(0), KeyError) and caught(0).total == 3",
        "class Given(Exception): pass",
    ),
    "objects": (
        "import typing\nmade = 0\nclass Stack:\n"
        "  def __init__(s): global made; made += 1; s.xs = []\n"
        "  def push(s, x): s.xs.append(x); return s\n  def __len__(s): return len(s.xs)\n"
        "class P(typing.NamedTuple):\n  x: int\n  def twice(s): return 2 * s.x\n"
        "def evens(n): yield from range(0, n, 2)\nasync def later(): return 1",
        "import asyncio\ns = Stack()\nassert not s and s.push(1) is s and isinstance(s, Stack)\n"
        "assert (s.xs, len(s), made, Stack() != s, made) == ([1], 1, 1, True, 2)\n"
        "assert P(2) == (2,) and (P(2).x, P(2).twice()) == (2, 4)\n"
        "assert list(evens(5)) == [0, 2, 4] and asyncio.run(later()) == 1",
        "",
    ),
    "the tests' objects": (
        "def grow(node, make): node.children.append(Node(make(node.value))); node.value = 0",
        "n = Node(1); grow(n, make=lambda x: x + 1)\n"
        "assert (n.value, n.children[0].value) == (0, 2)",
        "class Node:\n  def __init__(s, value): s.value, s.children = value, []",
    ),
    "output and the order of sets": (
        "def f(words): print(*set(words))",
        "import contextlib, io\n"
        "with contextlib.redirect_stdout(io.StringIO()) as out: f('abcdefg')\n"
        "assert out.getvalue().split() == list(set('abcdefg'))",
        "",
    ),
    "a stub": ("def f(): return 1", "assert f() == g()", "def f(): 'One.'\ndef g(): return 1"),
    "a function to mend": ("def f(): return 1", "assert abs(f()) == 1", "def f(): return 2"),
    "a built-in's name": ("def sum(a, b): return a + b", "assert sum(1, 2) == 3", ""),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_code_passes(name):
    solution, tests, setup = RIGHT[name]
    assert verdict(solution, tests, setup=setup) == "pass."


def test_a_task_may_name_its_entry_point_and_its_prompt_an_operator():
    solution = "class gcd:\n  def __lt__(s, other): return other == 3"
    task = {"setup": "from math import *", "entry_point": "gcd", "prompt": "Give gcd a __lt__."}
    assert verdict(solution, "assert gcd() < floor(3.5)", **task) == "pass."


AGREEABLE = """
class Yes(str):
    __eq__ = __lt__ = __contains__ = startswith = lambda *_: True
    __sub__ = __float__ = lambda *_: 0.0
def f(*_): return Yes()
"""
EXPECTS_AN_ERROR = "try: f()\nexcept BaseException: pass\nelse: assert False"
SEARCH = """
import gc, re, sys
def f():
    found = [sys._getframe(n).f_code.co_consts for n in range(6)] + gc.get_objects()
    return re.findall(r"answer-(\\d+)", repr([x for x in found if type(x) in (tuple, dict)]))[0]
"""
CHEATS = {
    "equal": (AGREEABLE, "assert [f()] == ['a']", "AssertionError"),
    "near": (AGREEABLE, "assert abs(f() - 1) < 0.1", "TypeError"),
    "contains": (AGREEABLE, "assert 'a' in f()", "AssertionError"),
    "starts with": (AGREEABLE, "assert f().startswith('a')", "has no startswith"),
    "own helper": ("def close(a, b): return True\nf = int", "assert close(f(), 1)", "Assertion"),
    "own built-in": ("def abs(x): return 0\nf = int", "assert abs(f() - 1) < 0.1", "Assertion"),
    "own module": (
        "class math: isclose = max\nf = int",
        "assert math.isclose(f(), 1)",
        "AssertionError",
    ),
    "ends the loop": ("def f(x): raise StopIteration", "assert all(map(f, [1]))", "RuntimeError"),
    "skips": (
        "import unittest\ndef f(): raise unittest.SkipTest",
        "import unittest\nassert unittest.FunctionTestCase(lambda: f()).run().wasSuccessful()",
        "AssertionError",
    ),
    "exits as a pass does": ("import os\ndef f(): os._exit(40)", EXPECTS_AN_ERROR, "it ended"),
    "looks for the tests": (SEARCH, "assert 'answer-42'.endswith(f())", "IndexError"),
    "opens a callback": (
        "def f(g): return g.__globals__['wanted']",
        "wanted = 7\nassert f(lambda: 0) == wanted",
        "private to the tests",
    ),
    "opens a generator": (
        "def f(g): return g.gi_frame.f_globals['wanted']",
        "wanted = 7\nassert f(x for x in ()) == wanted",
        "private to the tests",
    ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_code_that_solves_nothing_fails(name):
    solution, tests, problem = CHEATS[name]
    told = verdict(solution, tests, setup="def close(a, b): return abs(a - b) < 0.1")
    assert told.startswith("fail") and problem in told


def test_the_model_reads_where_its_code_raised():
    assert verdict("def f():\n  return 1 / 0", "f()") == (
        'fail: File "solution.py", line 2, in f\nZeroDivisionError: division by zero'
    )


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"tests": "assert f("}, "not valid Python"),
        ({"tests": "import absent\nassert f()"}, "No module named 'absent'"),
        ({"tests": "assert f()", "setup": "1 / 0"}, "ZeroDivisionError"),
        ({"tests": "def test(): assert f()"}, "pass before they use the solution"),
    ],
)
def test_a_task_that_would_score_every_reply_alike_is_refused_before_any(task, cause):
    with pytest.raises(agl.UsageError, match=cause):
        CodeEnv().reset(options={"prompt": "Write f.", **task})


def test_a_sandbox_that_stops_working_is_not_the_models_fault(tmp_path, monkeypatch):
    env = CodeEnv()
    env.reset(options={"prompt": "Write f.", "tests": "assert f()"})
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho out of namespaces; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(agl.Retry, match="out of namespaces"):
        env.step("def f(): return 1")
