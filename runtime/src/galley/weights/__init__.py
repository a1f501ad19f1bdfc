"""How weights leave a trainer: as checkpoint files, as an export, or in buckets to a sampler."""
