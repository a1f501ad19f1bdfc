"""Defines the keys that say which fields of a row to read."""

from galley.recipe.section import Section, Text

# The columns that have no meaning for each kind of data that an algorithm may need.
UNREAD_COLUMNS = {
    "prompts": ("response", "chosen", "rejected"),
    "demonstrations": ("answer", "chosen", "rejected"),
    "preferences": ("answer", "response"),
}


class Columns(Section):
    prompt: Text | None = None
    """The field of the prompt or conversation. A dot leads into a nested field."""
    context: Text | None = None
    """The field of a passage that goes before the prompt."""
    options: Text | None = None
    """The field of a multiple-choice question's options, which go after the prompt."""
    answer: Text | None = None
    """The field of the reference answer, for rewards."""
    response: Text | None = None
    """The field of the response, for SFT."""
    chosen: Text | None = None
    """The field of the better response, for DPO."""
    rejected: Text | None = None
    """The field of the worse response, for DPO."""
    ignore: list[Text] = []
    """Fields to keep from the model although they have a usual name. Rewards still get them."""
