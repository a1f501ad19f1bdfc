# The same RLVR on FSDP2, with weights and optimizer on the host, as under ZeRO-3 offload.
extends: grpo-qwen3-8b-2n8d-megatron-tp2-rlvr
trainer:
  backend: fsdp
  tp: 1
  offload_params: true
