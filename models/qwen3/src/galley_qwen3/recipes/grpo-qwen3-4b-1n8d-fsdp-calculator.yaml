# An agent with a calculator: GRPO on GSM8K, with colocated vLLM.
model:
  path: Qwen/Qwen3-4B
data:
  train: openai/gsm8k:main
  system_prompt: Solve the problem, using the calculator for arithmetic. Put the final answer in \boxed{}.
agent:
  tools: [calculator]
  max_turns: 8
  max_tokens: 4096
reward:
  require_stop: true
rollout:
  engine: vllm
  prompts_per_step: 32
  max_new_tokens: 2048  # a turn includes its thinking
trainer:
  recompute: true
  tokens_per_microbatch: 8192
cluster:
  launcher: ray
  devices_per_node: 8
  platforms: [cuda, ascend]
run:
  steps: 200
