recipe: grpo-qwen3-4b-1n1d-fsdp-lora
platform: cuda
steps: 10
minutes: 30
checks:
  - mean(train/gen_kl_error) < 0.002
  - max(train/mismatch_alarm) < 1
  - max(train/grad_norm) > 0
  - max(train/reward) > 0.5
  - max(memory/peak_gib) < 21
