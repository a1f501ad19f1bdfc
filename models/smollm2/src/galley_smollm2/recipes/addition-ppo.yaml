# The quickstart's task under PPO.
extends: quickstart
algorithm:
  name: ppo
  gae_lambda: 1.0
  critic_lr: 2.0e-5
validation:
  every: 4
run:
  steps: 8
