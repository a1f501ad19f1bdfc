"""A stand-in for MindSpeed core_r0.16.0, with those of its effects that can hurt a caller."""
