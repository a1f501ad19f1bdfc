# A check of Megatron, MindSpeed and vllm-ascend on 1B of random weights, with no download.
extends: grpo-qwen3-30b-a3b-2n8d-megatron-tp2ep8
model:
  trim:
    params: 1B
data:
  train: addition
  validation: null
reward:
  function: hashed  # random weights would score 0 on every answer, and get no gradient
rollout:
  samples_per_prompt: 2
  tp: 2
  eager: true
trainer:
  pp: 2
  ep: 2
cluster:
  nodes: 1
  platforms: [ascend]
run:
  steps: 2
