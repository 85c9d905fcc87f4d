# Claude Code with its own prompt and tools.
command: >-
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 claude --print --dangerously-skip-permissions
