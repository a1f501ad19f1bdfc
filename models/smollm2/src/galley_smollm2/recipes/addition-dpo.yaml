# SmolLM2-135M-Instruct learns to prefer right sums to near misses.
extends: quickstart
algorithm:
  name: dpo
  rows_per_step: 8
optimizer:
  lr: 5.0e-6
validation:
  every: 4
run:
  steps: 8
