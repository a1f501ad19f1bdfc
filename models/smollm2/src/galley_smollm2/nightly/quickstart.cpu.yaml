recipe: quickstart
platform: cpu
steps: 10
minutes: 15
checks:
  - last(val/accuracy) > 0.4
  - max(train/max_logprob_error) < 0.0002
