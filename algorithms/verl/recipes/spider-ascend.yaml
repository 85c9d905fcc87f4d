# The SQL agent on Spider, on the NPUs of one Ascend machine.
algorithm: verl
model: Qwen/Qwen2.5-Coder-1.5B-Instruct  # its chat template has the Hermes tool format
device: ascend
adapters: [langgraph]
runners: 8
epochs: 2
tasks_per_step: 32
group_size: 4
max_prompt_tokens: 4096
max_response_tokens: 2048
learning_rate: 1e-6
val_every: 32
save_every: 64
verl:
  algorithm.use_kl_in_reward: false
  actor_rollout_ref.model.enable_gradient_checkpointing: true
  actor_rollout_ref.rollout.gpu_memory_utilization: 0.5
