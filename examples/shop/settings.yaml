model: ibm-granite/granite-4.0-350m
minutes: 10
env_args: {tools: [cancel, redirect], user_turns: 2, user_tokens: 32}
adapters: []
