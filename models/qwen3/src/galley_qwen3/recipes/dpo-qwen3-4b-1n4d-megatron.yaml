# DPO on UltraFeedback. The reference's scores are computed once, so all four devices train.
algorithm:
  name: dpo
  rows_per_step: 64
  max_response_tokens: 512
model:
  path: Qwen/Qwen3-4B
data:
  train: trl-lib/ultrafeedback_binarized
  max_prompt_tokens: 512
trainer:
  backend: megatron
  recompute: true
  tokens_per_microbatch: 8192
cluster:
  devices_per_node: 4
  platforms: [cuda, ascend]
optimizer:
  warmup_steps: 20
run:
  steps: 500
  seed: 42
