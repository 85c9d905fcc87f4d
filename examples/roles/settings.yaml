policies: [first, second]
max_tokens: 6
learning_rate: 3e-4
tasks_per_step: 4
steps: 20
adapters: []
