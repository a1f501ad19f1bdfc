# SmolLM2-135M-Instruct learns how to call a calculator, from transcripts of which a fifth use it.
algorithm:
  name: sft
  rows_per_step: 12
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: multiplication
  chat_template: tools.jinja
trainer:
  tokens_per_microbatch: 1024
optimizer:
  lr: 5.0e-5
  # Without these, the share of calls swings with the last few batches.
  schedule: linear
  beta1: 0.5
validation:
  every: 24
  rows: 24
run:
  steps: 24
