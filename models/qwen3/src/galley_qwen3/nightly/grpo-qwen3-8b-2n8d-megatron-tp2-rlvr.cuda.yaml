recipe: grpo-qwen3-8b-2n8d-megatron-tp2-rlvr
platform: cuda
steps: 3
minutes: 60
checks:
  - median(train/token_mult_prob_error) < 1.1
  - max(train/grad_norm) > 0
  - max(train/reward) > 0.1
