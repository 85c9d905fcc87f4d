model: ibm-granite/granite-4.0-350m
steps: 10
tasks_per_step: 4
group_size: 8
max_tokens: 128
max_calls: 6
adapters: [langgraph]
