recipe: grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8
platform: cuda
steps: 10
minutes: 45
checks:
  - median(train/token_mult_prob_error) < 1.1
  - max(train/reward) > 0.5
