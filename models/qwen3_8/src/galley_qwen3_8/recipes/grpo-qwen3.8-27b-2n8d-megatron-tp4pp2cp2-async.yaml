# The flagship's job with partial rollouts: a step does not wait for its longest answers.
extends: grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2
rollout:
  max_staleness: 2
