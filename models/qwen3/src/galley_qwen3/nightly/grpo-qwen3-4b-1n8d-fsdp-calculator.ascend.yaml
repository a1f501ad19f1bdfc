extends: grpo-qwen3-4b-1n8d-fsdp-calculator.cuda
platform: ascend
