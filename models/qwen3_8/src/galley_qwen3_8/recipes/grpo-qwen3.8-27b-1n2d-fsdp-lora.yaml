# GRPO on GSM8K with LoRA and vLLM, on two devices of 80 GB.
model:
  path: Qwen/Qwen3.8-27B
lora:
  rank: 32
data:
  train: openai/gsm8k:main
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  chat_template_kwargs:
    enable_thinking: false
  max_prompt_tokens: 512
rollout:
  engine: vllm
  prompts_per_step: 16
  max_new_tokens: 2048
  tp: 2
  memory_fraction: 0.8
trainer:
  recompute: true
  tokens_per_microbatch: 8192
cluster:
  devices_per_node: 2
  platforms: [cuda]
optimizer:
  lr: 1.0e-5
run:
  steps: 200
