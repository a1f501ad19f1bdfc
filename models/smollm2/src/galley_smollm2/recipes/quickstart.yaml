# SmolLM2-135M-Instruct learns to finish two-digit sums, in minutes on a laptop.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: addition
rollout:
  max_new_tokens: 24
trainer:
  tokens_per_microbatch: 1024
optimizer:
  lr: 2.0e-5
validation:
  rows: 100
run:
  steps: 10
