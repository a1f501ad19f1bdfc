recipe: grpo-qwen3.8-27b-1n2d-fsdp-lora
platform: cuda
steps: 5
minutes: 60
checks:
  - mean(train/gen_kl_error) < 0.002
  - max(train/mismatch_alarm) < 1
  - max(train/grad_norm) > 0
  - max(train/reward) > 0.5
