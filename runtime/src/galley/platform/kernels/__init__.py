"""The kernels: a portable one for each operation, and each platform's fused ones."""
