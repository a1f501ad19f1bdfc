# GRPO from random weights, with no download: name the first of three digits.
model:
  path: Qwen/Qwen3-30B-A3B
  trim:
    params: 300K
data:
  train: first_digit
reward:
  function: exact_match
rollout:
  prompts_per_step: 32
  samples_per_prompt: 16
  max_new_tokens: 1
optimizer:
  lr: 1.0e-3
run:
  steps: 150
