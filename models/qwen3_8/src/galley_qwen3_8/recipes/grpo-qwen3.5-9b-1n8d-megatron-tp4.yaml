# GRPO on OpenMathInstruct-2, with Megatron and colocated vLLM.
algorithm:
  baseline: leave_one_out
  kl_coef: 0.01
model:
  path: Qwen/Qwen3.5-9B
data:
  train: nvidia/OpenMathInstruct-2@train_1M
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  chat_template_kwargs:
    enable_thinking: false  # 3072 tokens would cut most thinking off
rollout:
  engine: vllm
  prompts_per_step: 32
  max_new_tokens: 3072
  tp: 4
  memory_fraction: 0.7
trainer:
  backend: megatron
  tp: 4
  recompute: true
  tokens_per_microbatch: 16384
cluster:
  launcher: ray
  devices_per_node: 8
  platforms: [cuda, ascend]
optimizer:
  lr: 5.0e-6
  warmup_steps: 13
  weight_decay: 0.01
run:
  steps: 500
