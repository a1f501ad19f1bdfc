# RLVR on DeepMath: REINFORCE with a difficulty filter. One node trains, and one samples.
algorithm:
  baseline: batch_mean
  normalize: batch
  minibatches: 2
  dual_clip: 3
  reward_clip: 10
  advantage_clip: 2
  mask_overlong: true
  dynamic_sampling:
    min_reward: 0.2
    max_reward: 0.95
model:
  path: Qwen/Qwen3-8B
data:
  train: zwhe99/DeepMath-103K
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
  chat_template_kwargs:
    enable_thinking: false
  max_prompt_tokens: 2048
rollout:
  engine: vllm
  placement: split
  prompts_per_step: 16
  max_new_tokens: 8192
  temperature: 0.99
  top_k: 100
  top_p: 0.99
  memory_fraction: 0.85
trainer:
  backend: megatron
  tp: 2
  recompute: true
  tokens_per_microbatch: 16384
cluster:
  launcher: ray
  nodes: 2
  devices_per_node: 8
  platforms: [cuda, ascend]
optimizer:
  warmup_steps: 20
run:
  steps: 200
  seed: 42
