recipe: grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2-calculator
platform: cuda
steps: 5
minutes: 45
checks:
  - mean(train/gen_kl_error) < 0.002
  - max(train/tool_calls) > 0
  - max(train/reward) > 0.5
