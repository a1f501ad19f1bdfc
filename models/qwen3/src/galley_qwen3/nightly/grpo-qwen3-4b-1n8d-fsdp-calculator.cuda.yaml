recipe: grpo-qwen3-4b-1n8d-fsdp-calculator
platform: cuda
steps: 10
minutes: 30
checks:
  - mean(train/gen_kl_error) < 0.002
  - max(train/tool_calls) > 0
  - max(train/reward) > 0.5
