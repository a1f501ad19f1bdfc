"""How a model family writes its turns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reply:
    """An assistant's turn, with its thinking apart from what it says."""

    thinking: str
    text: str
    is_still_thinking: bool = False
    """True if the thinking never ended, so that the turn holds no answer."""


@dataclass(frozen=True, kw_only=True)
class Renderer:
    """Holds a family's conventions for turns. The checkpoint's chat template lays them out."""

    thinking_start: str = "<think>"
    thinking_end: str = "</think>"

    def opens_thinking(self, prompt: str) -> bool:
        """Returns True if a rendered prompt ends inside a thinking block."""
        return prompt.rstrip().endswith(self.thinking_start)

    def parse_reply(self, response: str, *, opens_thinking: bool = False) -> Reply:
        """Splits a sampled response. `opens_thinking` is true if its prompt began the thinking."""
        thinking, end, rest = response.rpartition(self.thinking_end)
        if not end and (opens_thinking or self.thinking_start in response):
            return Reply(response.replace(self.thinking_start, "", 1), "", is_still_thinking=True)
        text = rest.partition(self.thinking_start)[0]
        return Reply(thinking.replace(self.thinking_start, "", 1), text)
