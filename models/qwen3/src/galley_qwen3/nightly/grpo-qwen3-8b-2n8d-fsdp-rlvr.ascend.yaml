extends: grpo-qwen3-8b-2n8d-fsdp-rlvr.cuda
platform: ascend
