extends: grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8-replay.cuda
platform: ascend
