"""The sampler for production: replicas of vLLM, each with its own tensor parallelism."""
