extends: grpo-qwen3.5-9b-1n8d-megatron-tp4.cuda
platform: ascend
