recipe: grpo-qwen3.5-9b-1n8d-megatron-tp4
platform: cuda
steps: 10
minutes: 60
overrides: [checkpoint.every=5]
checks:
  - mean(train/gen_kl_error) < 0.002
  - max(train/reward) > 0.5
