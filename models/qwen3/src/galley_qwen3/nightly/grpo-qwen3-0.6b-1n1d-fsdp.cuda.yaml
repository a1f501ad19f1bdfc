recipe: grpo-qwen3-0.6b-1n1d-fsdp
platform: cuda
steps: 10
minutes: 30
checks:
  - mean(train/gen_kl_error) < 0.002
  - max(train/reward) > 0.3
