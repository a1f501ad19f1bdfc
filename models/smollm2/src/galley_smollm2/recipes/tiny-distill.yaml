# On-policy distillation with no download: the policy learns a larger random model's preferences.
extends: tiny
algorithm:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct
  teacher_trim:
    params: 200K
run:
  steps: 60
