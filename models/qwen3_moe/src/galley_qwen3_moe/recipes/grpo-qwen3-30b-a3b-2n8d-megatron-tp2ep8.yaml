# GRPO on GSM8K, with the experts divided within each node.
algorithm:
  minibatches: 2
  clip_high: 0.28
  dual_clip: 10
model:
  path: Qwen/Qwen3-30B-A3B
data:
  train: openai/gsm8k:main
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  chat_template_kwargs:
    enable_thinking: false
  max_prompt_tokens: 512
rollout:
  engine: vllm
  prompts_per_step: 16
  max_new_tokens: 1024
  tp: 4
trainer:
  backend: megatron
  tp: 2
  ep: 8
  recompute: true
  tokens_per_microbatch: 8192
cluster:
  launcher: ray
  nodes: 2
  devices_per_node: 8
  platforms: [cuda, ascend]
run:
  steps: 200
