"""Exports the built-in reward functions. Each takes a response and its row, and returns a score."""

from galley.rewards.maths import math_answer
from galley.rewards.text import exact_match, format_match, hashed, multiple_choice

__all__ = ["exact_match", "format_match", "hashed", "math_answer", "multiple_choice"]
