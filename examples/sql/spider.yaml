model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 30
tasks_per_step: 8
group_size: 8
learning_rate: 1e-4
temperature: 0.8
max_tokens: 64
val_every: 30
