"""The sampler that needs nothing but torch."""
