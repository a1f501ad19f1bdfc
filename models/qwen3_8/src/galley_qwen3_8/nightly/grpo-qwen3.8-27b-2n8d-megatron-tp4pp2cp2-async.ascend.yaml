extends: grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2-async.cuda
platform: ascend
