recipe: distill-qwen3-0.6b-1n2d-fsdp
platform: cuda
steps: 20
minutes: 30
checks:
  - mean(train/gen_kl_error) < 0.002
  - min(train/grad_norm) > 0
  - min(train/teacher_kl) > 0
  - last(train/teacher_kl) < 0.5
