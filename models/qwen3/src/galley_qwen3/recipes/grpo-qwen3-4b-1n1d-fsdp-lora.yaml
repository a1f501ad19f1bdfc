# GRPO on GSM8K with LoRA and vLLM, on one device of 24 GB.
extends: grpo-qwen3-0.6b-1n1d-fsdp
model:
  path: Qwen/Qwen3-4B
lora:
  rank: 32
rollout:
  engine: vllm
  max_new_tokens: 1024
  memory_fraction: 0.8
trainer:
  recompute: true
  tokens_per_microbatch: 4096
optimizer:
  lr: 1.0e-5
