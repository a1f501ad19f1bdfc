# SFT from random weights, with no download.
extends: tiny
algorithm:
  name: sft
optimizer:
  lr: 3.0e-3
run:
  steps: 50
