# The same job with a third node, which keeps sampling while the first two train.
extends: grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8
rollout:
  max_staleness: 2
  placement: split
  devices: 8
  memory_fraction: 0.85
cluster:
  nodes: 3
