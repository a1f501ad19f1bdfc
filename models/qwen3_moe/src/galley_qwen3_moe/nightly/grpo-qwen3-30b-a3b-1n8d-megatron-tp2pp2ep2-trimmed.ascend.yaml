recipe: grpo-qwen3-30b-a3b-1n8d-megatron-tp2pp2ep2-trimmed
platform: ascend
steps: 2
minutes: 15
checks:
  - min(train/grad_norm) > 0
  - median(train/token_mult_prob_error) < 1.1
