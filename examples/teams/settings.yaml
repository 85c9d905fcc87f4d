model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 10
tasks_per_step: 2
group_size: 6
learning_rate: 3e-4
max_tokens: 40
