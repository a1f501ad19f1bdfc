# GRPO on GSM8K on one device, with the built-in sampler.
model:
  path: Qwen/Qwen3-0.6B
data:
  train: openai/gsm8k:main
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  chat_template_kwargs:
    enable_thinking: false
  max_prompt_tokens: 512
rollout:
  prompts_per_step: 16
  max_new_tokens: 512
  cache_gib: 8
trainer:
  tokens_per_microbatch: 2048
cluster:
  platforms: [cuda, ascend]
run:
  steps: 200
