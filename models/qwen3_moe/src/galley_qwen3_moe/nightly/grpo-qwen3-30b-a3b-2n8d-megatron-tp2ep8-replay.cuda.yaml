recipe: grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8-replay
platform: cuda
steps: 5
minutes: 30
checks:
  - median(train/token_mult_prob_error) < 1.05
  - max(moe/routing_disagreement) > 0
  - max(moe/routing_disagreement) < 0.5
  - max(train/reward) > 0.5
