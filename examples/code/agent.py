"""An agent that writes a function, and gets one more try if the tests fail."""

from agl_environments import CodeEnv, as_agent

CodeEnv()  # with no sandbox, stop here, before a model loads

solve = as_agent(CodeEnv, system="Reply with one block of Python.", max_turns=2)
