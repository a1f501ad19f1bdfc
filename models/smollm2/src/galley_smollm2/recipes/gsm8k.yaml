# SmolLM2-135M-Instruct on GSM8K from the Hub, with room for worked answers.
extends: quickstart
data:
  train: openai/gsm8k:main
rollout:
  max_new_tokens: 256
optimizer:
  lr: 5.0e-6
validation:
  every: 25
  rows: 200
run:
  steps: 100
