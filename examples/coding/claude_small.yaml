# Claude Code, trimmed by its own options to one tool and a prompt that suits a small model.
command: >-
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 claude --print --dangerously-skip-permissions
  --bare --tools Bash --system-prompt "Do the task with the Bash tool, then say Done."
max_tokens: 128
max_calls: 6
