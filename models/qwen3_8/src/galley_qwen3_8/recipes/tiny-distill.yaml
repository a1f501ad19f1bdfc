# On-policy distillation with no download: the policy learns a larger random model's preferences.
extends: tiny
algorithm:
  name: distill
  teacher: Qwen/Qwen3.8-27B
  teacher_trim:
    params: 1M
run:
  steps: 60
