extends: grpo-qwen3-4b-1n1d-fsdp-lora.cuda
platform: ascend
