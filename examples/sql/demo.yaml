model: HuggingFaceTB/SmolLM2-135M-Instruct
steps: 20
tasks_per_step: 6
group_size: 8
learning_rate: 3e-4
temperature: 0.8
max_tokens: 32
val_every: 10
adapters: [langgraph]
# Plain GRPO, so that every step takes the same short time.
refill: 1
choose_tasks: false
warmup_steps: 0
