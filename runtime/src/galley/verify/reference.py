"""Keeps the import path that the tests of released families use."""

from galley.ops.verify.reference import make_samples, plain_model, worst_relative_error

__all__ = ["make_samples", "plain_model", "worst_relative_error"]
