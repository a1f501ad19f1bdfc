recipe: dpo-qwen3-4b-1n4d-megatron
platform: cuda
steps: 40
minutes: 30
checks:
  - min(train/grad_norm) > 0
  - first(train/loss) < 0.71
  - first(train/loss) > 0.68
  - last(val/loss) < 0.693
