# The same job with routing replay: the trainer uses the experts that vLLM chose.
extends: grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8
trainer:
  routing_replay: true
