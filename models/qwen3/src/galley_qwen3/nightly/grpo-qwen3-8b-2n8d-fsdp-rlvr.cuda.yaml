extends: grpo-qwen3-8b-2n8d-megatron-tp2-rlvr.cuda
recipe: grpo-qwen3-8b-2n8d-fsdp-rlvr
