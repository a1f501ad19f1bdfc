"""Tells the sampler's passes from the trainer's, which may share one model."""

import torch

sampler_pass = torch.inference_mode
"""Only the sampler enters it; the trainer scores under `no_grad`."""
is_sampling = torch.is_inference_mode_enabled
