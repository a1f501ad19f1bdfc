extends: grpo-qwen3.5-9b-1n8d-megatron-tp4.cuda
recipe: grpo-qwen3.8-27b-2n8d-fsdp
