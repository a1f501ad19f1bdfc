# SmolLM2-135M-Instruct learns how to call a calculator, from transcripts of which 30% use it.
algorithm:
  name: sft
  rows_per_step: 16
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: multiplication
  chat_template: tools.jinja
trainer:
  tokens_per_microbatch: 1024
optimizer:
  lr: 1.0e-4
validation:
  every: 20
  rows: 100
run:
  steps: 20
