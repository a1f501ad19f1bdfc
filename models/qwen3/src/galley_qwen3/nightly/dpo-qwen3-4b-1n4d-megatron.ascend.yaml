extends: dpo-qwen3-4b-1n4d-megatron.cuda
platform: ascend
