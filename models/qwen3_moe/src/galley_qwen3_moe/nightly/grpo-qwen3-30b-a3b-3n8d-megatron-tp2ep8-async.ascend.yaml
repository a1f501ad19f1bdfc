extends: grpo-qwen3-30b-a3b-3n8d-megatron-tp2ep8-async.cuda
platform: ascend
