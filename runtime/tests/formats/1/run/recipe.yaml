algorithm:
  clip: 0.2
  clip_high: null
  dual_clip: null
  ratio: token
  loss_normalization: token
  importance_cap: null
  entropy_coef: 0.05
  kl_coef: 0.1
  reward_clip: null
  advantage_clip: null
  mask_overlong: false
  overlong_tokens: 0
  overlong_penalty: 1.0
  epochs: 1
  minibatches: 2
  name: ppo
  gamma: 1.0
  gae_lambda: 0.95
  whiten_advantages: true
  kl_in: reward
  value_clip: 0.2
  critic_lr: 0.001
  critic_warmup_steps: 0
model:
  path: Qwen/Qwen3-0.6B
  trim:
    layers: null
    params: 36000
    weights: random
  router_aux_loss_coef: 0.0
data:
  train: first_digit
  columns:
    prompt: null
    answer: null
    response: null
    chosen: null
    rejected: null
  validation: holdout
  system_prompt: null
  chat_template_kwargs: {}
  max_prompt_tokens: 1024
  shuffle: true
reward:
  function: hashed
  weight: 1.0
  arguments: {}
  extra: []
  failure_score: 0.0
  timeout_seconds: 30.0
  workers: null
  require_stop: false
rollout:
  engine: builtin
  prompts_per_step: 4
  samples_per_prompt: 2
  max_new_tokens: 3
  temperature: 1.0
  top_k: null
  top_p: 1.0
  cache_gib: 2.0
  tp: 1
  placement: colocated
  devices: null
  memory_fraction: 0.6
  eager: false
  vllm_arguments: {}
trainer:
  backend: megatron
  dtype: auto
  packing: true
  tokens_per_microbatch: 4096
  recompute: false
  tp: 1
  sequence_parallel: true
  pp: 1
  vpp: 1
  first_stage_layers: null
  last_stage_layers: null
  cp: 1
  ep: 1
  etp: 1
  length_multiple: null
  offload_params: false
  offload_optimizer: false
cluster:
  launcher: local
  nodes: 1
  devices_per_node: 2
  platforms: []
  wait_minutes: 2.0
  timeout_minutes: 120.0
optimizer:
  lr: 0.0005
  schedule: constant
  warmup_steps: 0
  min_lr: 0.0
  beta1: 0.9
  beta2: 0.999
  eps: 1e-08
  weight_decay: 0.0
  no_weight_decay: null
  lr_scale: {}
  max_grad_norm: 1.0
validation:
  every: 10
  rows: 2
run:
  dir: run
  steps: 2
  seed: 0
  max_minutes: null
  max_restarts: 0
checkpoint:
  every: 50
  keep: 1
  keep_best: false
logging:
  samples: 1
  tensorboard: false
  wandb_project: null
