# The flagship's job on FSDP2.
extends: grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2
trainer:
  backend: fsdp
  tp: 1
  pp: 1
  cp: 1
  tokens_per_microbatch: 8192
