extends: grpo-qwen3-0.6b-1n1d-fsdp.cuda
platform: ascend
