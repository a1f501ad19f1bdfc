extends: distill-qwen3-0.6b-1n2d-fsdp.cuda
platform: ascend
