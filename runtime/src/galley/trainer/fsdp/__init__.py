"""The backend that trains a transformers model."""
