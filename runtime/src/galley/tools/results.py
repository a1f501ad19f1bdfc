"""Defines what a tool call gives back to the model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolResult:
    text: str
    is_error: bool = False

    @classmethod
    def error(cls, message: str) -> "ToolResult":
        """Returns a failed call's result, in the form that TRL gives it."""
        return cls(str({"error": message}), is_error=True)
