# The flagship: the 9B's job for Qwen3.8-27B, on two nodes.
extends: grpo-qwen3.5-9b-1n8d-megatron-tp4
model:
  path: Qwen/Qwen3.8-27B
trainer:
  pp: 2
  cp: 2
  length_multiple: 16
cluster:
  nodes: 2
