extends: grpo-qwen3.8-27b-2n8d-fsdp.cuda
platform: ascend
