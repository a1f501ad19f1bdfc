# The quickstart with a LoRA adapter, at ten times the learning rate.
extends: quickstart
lora:
  rank: 8
optimizer:
  lr: 2.0e-4
