# GRPO teaches the model of `quickstart-agent-sft` to use its calculator every time.
extends: quickstart
data:
  train: multiplication
agent:
  tools: [calculator]
  max_turns: 2
  max_tokens: 128
rollout:
  prompts_per_step: 4
  max_new_tokens: 48
optimizer:
  lr: 1.0e-5
run:
  steps: 8
