"""The conformance suite that every family's tests run."""

from galley.testing.conformance import Conformance

__all__ = ["Conformance"]
