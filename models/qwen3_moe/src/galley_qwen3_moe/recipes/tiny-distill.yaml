# On-policy distillation with no download: the policy learns a larger random model's preferences.
extends: tiny
algorithm:
  name: distill
  teacher: Qwen/Qwen3-30B-A3B
  teacher_trim:
    params: 500K
run:
  steps: 60
