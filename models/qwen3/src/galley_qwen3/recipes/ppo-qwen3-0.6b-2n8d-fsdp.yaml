# PPO on GSM8K across two nodes: the RayJob for Ascend A3.
algorithm:
  name: ppo
  gae_lambda: 1.0
  minibatches: 2
model:
  path: Qwen/Qwen3-0.6B
data:
  train: openai/gsm8k:main
  system_prompt: Answer briefly, and put the final answer in \boxed{}.
  chat_template_kwargs:
    enable_thinking: false
  max_prompt_tokens: 512
rollout:
  engine: vllm
  prompts_per_step: 16
  samples_per_prompt: 1
  max_new_tokens: 128
  memory_fraction: 0.8
trainer:
  offload_params: true
cluster:
  launcher: ray
  nodes: 2
  devices_per_node: 8
  platforms: [ascend, cuda]
