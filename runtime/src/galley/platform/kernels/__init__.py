"""Holds a portable kernel for each operation, and each platform's fused ones."""
