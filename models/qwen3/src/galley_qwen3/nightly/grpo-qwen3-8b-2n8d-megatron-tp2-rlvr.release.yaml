# For the guide's training curves.
extends: grpo-qwen3-8b-2n8d-megatron-tp2-rlvr.cuda
steps: 200
minutes: 1440
