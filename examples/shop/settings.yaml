model: ibm-granite/granite-4.0-350m
env_args: {tools: [cancel, redirect], user_turns: 2, user_tokens: 32}
policies: [assistant]  # the customer then shares the frozen weights, in place of a second copy
steps: 8
tasks_per_step: 6
group_size: 4
refill: 2
max_tokens: 48
max_calls: 5
learning_rate: 2e-5  # at 1e-4, one step against guessing stopped all tool calls
warmup_steps: 1
lr_schedule: linear
cache_tokens: 12000
concurrency: 32
adapters: []
