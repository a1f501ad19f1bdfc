"""A stand-in for fla_npu. Galley calls its convolution, and MindSpeed its delta rule."""
