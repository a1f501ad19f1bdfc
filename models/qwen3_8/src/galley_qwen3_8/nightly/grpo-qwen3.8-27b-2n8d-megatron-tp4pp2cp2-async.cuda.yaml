recipe: grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2-async
platform: cuda
steps: 6
minutes: 45
checks:
  - mean(train/gen_kl_error) < 0.002
  - max(train/max_staleness) > 0
  - max(train/max_staleness) < 3
  - max(train/reward) > 0.5
