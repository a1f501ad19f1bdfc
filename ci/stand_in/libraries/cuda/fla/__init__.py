"""A stand-in for flash-linear-attention. `hatch run stand-in --real-fla` uses the real one."""
