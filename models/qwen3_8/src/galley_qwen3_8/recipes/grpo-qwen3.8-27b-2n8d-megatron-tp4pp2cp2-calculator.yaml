# The flagship's job as an agent with a calculator.
extends: grpo-qwen3.8-27b-2n8d-megatron-tp4pp2cp2
data:
  system_prompt: Solve the problem, using the calculator for arithmetic. Put the final answer in \boxed{}.
agent:
  tools: [calculator]
  max_turns: 8
  max_tokens: 4096
reward:
  require_stop: true
