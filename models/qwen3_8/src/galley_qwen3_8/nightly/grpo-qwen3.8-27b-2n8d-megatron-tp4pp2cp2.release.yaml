# For the guide's training curves.
extends: grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2.cuda
steps: 100
minutes: 600
overrides: []
