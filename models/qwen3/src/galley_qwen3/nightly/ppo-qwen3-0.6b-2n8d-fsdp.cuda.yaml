recipe: ppo-qwen3-0.6b-2n8d-fsdp
platform: cuda
steps: 3
minutes: 30
checks:
  - mean(train/gen_kl_error) < 0.002
  - min(train/grad_norm) > 0
  - min(critic/grad_norm) > 0
