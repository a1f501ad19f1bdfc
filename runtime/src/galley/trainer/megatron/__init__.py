"""The backend that trains Megatron-Core's GPTModel."""
