model: HuggingFaceTB/SmolVLM-256M-Instruct
image_columns: [chart]
# One tile of 64 tokens for each chart, where the model's default is 17.
image_processor: {do_image_splitting: false, size: {longest_edge: 512}}
max_tokens: 3
steps: 40
val_every: 40
tasks_per_step: 8
group_size: 8
refill: 1
learning_rate: 5e-5
adapters: []
