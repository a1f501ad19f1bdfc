extends: ppo-qwen3-0.6b-2n8d-fsdp.cuda
platform: ascend
