# On-policy distillation from Qwen3-8B on GSM8K's questions. The answers only measure it.
extends: grpo-qwen3-0.6b-1n1d-fsdp
algorithm:
  name: distill
  teacher: Qwen/Qwen3-8B
rollout:
  engine: vllm
  prompts_per_step: 64
  samples_per_prompt: 4
cluster:
  devices_per_node: 2
optimizer:
  lr: 1.0e-5
