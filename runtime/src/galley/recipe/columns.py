"""The keys that say which fields of a row to read."""

from galley.recipe.section import Section, Text


class Columns(Section):
    prompt: Text | None = None
    """The field of the prompt or conversation. A dot leads into a nested field."""
    answer: Text | None = None
    """The field of the reference answer, for rewards."""
    response: Text | None = None
    """The field of the response, for SFT."""
    chosen: Text | None = None
    """The field of the better response, for DPO."""
    rejected: Text | None = None
    """The field of the worse response, for DPO."""
