recipe: grpo-qwen3-30b-a3b-3n8d-megatron-tp2ep8-async
platform: cuda
steps: 10
minutes: 30
checks:
  - median(train/token_mult_prob_error) < 1.1
  - max(train/max_staleness) > 0
  - max(train/max_staleness) < 3
  - max(train/reward) > 0.5
